# Sourced from the checkout's root. Installs the Franka simulator, and defines `isolated COMMAND...` to run beside it.
python=$PWD/.venv/bin/python
home=$PWD/.venv-franky-sim

# franky-sim needs a newer MuJoCo than LIBERO allows, so it has an environment of its own.
if ! cmp -s tests/franka/requirements.txt "$home/requirements.txt"; then
  echo "Installing franky-sim in $home"
  "$python" -m venv --clear "$home"
  "$home/bin/pip" install --quiet --disable-pip-version-check --no-compile -r tests/franka/requirements.txt
  cp tests/franka/requirements.txt "$home"
fi

# The simulator's ports are fixed and it listens on every interface, so it gets a network with loopback only.
export FRANKY_SIM_PYTHON=$home/bin/python OMP_NUM_THREADS=1
isolated() {
  unshare --net $([[ $EUID == 0 ]] || echo --map-root-user) sh -c 'ip link set lo up && exec "$@"' sh "$@"
}
