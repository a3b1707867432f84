#!/usr/bin/env bash
# `make test-franka`: set up the Franka simulator and the camera libraries, then run every test marked `franka`.
# Arguments go to pytest: `-m "franka and slow"` runs those that are left out.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$PWD/.venv/bin/python
home=$PWD/.venv-franky-sim

scripts/apt-install gcc libc6-dev iproute2 libusb-1.0-0 libudev1 \
  python3-gi gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-base

# franky-sim needs a newer MuJoCo than LIBERO allows, so it has an environment of its own.
if ! cmp -s tests/franka/requirements.txt "$home/requirements.txt"; then
  echo "Installing franky-sim in $home"
  "$python" -m venv --clear "$home"
  "$home/bin/pip" install --quiet --disable-pip-version-check --no-compile -r tests/franka/requirements.txt
  cp tests/franka/requirements.txt "$home"
fi

# A Jetson's environment sees the system's GStreamer bindings. This one borrows them, or builds them for its Python.
export PYTHONPATH=$home/gi${PYTHONPATH:+:$PYTHONPATH}
if ! "$python" -c "import gi" 2>/dev/null; then
  rm -rf "$home/gi" && mkdir "$home/gi" && ln -s /usr/lib/python3/dist-packages/gi "$home/gi"
  if ! "$python" -c "import gi" 2>/dev/null; then
    rm "$home/gi/gi"
    scripts/apt-install libgirepository1.0-dev libcairo2-dev pkg-config
    "$home/bin/pip" install --quiet --target "$home/gi" "PyGObject<3.51"
  fi
fi

# The simulator's ports are fixed and it listens on every interface, so it gets a network with loopback only.
export FRANKY_SIM_PYTHON=$home/bin/python OMP_NUM_THREADS=1
as_user=$([[ $EUID == 0 ]] || echo --map-root-user)
isolated_pytest() {
  unshare --net $as_user sh -c 'ip link set lo up && exec "$@"' sh \
    "$python" -m pytest -m "franka and not slow" -o cache_dir="$home/pytest-cache" --timeout 150 tests/franka tests/cameras "$@"
}
status=0
isolated_pytest "$@" || status=$?
if ((status == 75)); then # See conftest.py.
  echo "The whole machine paused during every test that failed, so those run once more."
  status=0
  isolated_pytest --last-failed "$@" || status=$?
fi
exit "$status"
