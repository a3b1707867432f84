#!/usr/bin/env bash
# `make lab` and `make test-lab`. Arguments go to day.py.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/franka/set_up.sh
export PYTHONPATH=$PWD/tests${PYTHONPATH:+:$PYTHONPATH}
isolated "$python" -m lab.day "$@"
