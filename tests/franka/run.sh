#!/usr/bin/env bash
# `make test-franka`: set up the Franka simulator and the camera libraries, then run every test marked `franka`.
# Arguments go to pytest: `-m "franka and slow"` runs those that are left out.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/franka/set_up.sh

scripts/apt-install gcc libc6-dev iproute2 libusb-1.0-0 libudev1 \
  python3-gi gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-base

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

isolated_pytest() {
  isolated "$python" -m pytest -m "franka and not slow" -o cache_dir="$home/pytest-cache" --timeout 150 \
    tests/franka tests/cameras "$@"
}
status=0
isolated_pytest "$@" || status=$?
if ((status == 75)); then # See conftest.py.
  echo "The whole machine paused during every test that failed, so those run once more."
  status=0
  isolated_pytest --last-failed "$@" || status=$?
fi
exit "$status"
