"""twoam-serve and Policy.connect."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest
import zmq

from support.runs import Run, module
from support.serving import PATIENCE_S, Witness, eventually, random_observation, serving
from twoam import Chunk, Command, TwoamError
from twoam.errors import InputError
from twoam.wire import RemoteError, Unreachable, WireError
from twoam_bench import transport
from twoam_runtime import Policy
from twoam_runtime.cli import serve

COMMAND = Command("pick up the bowl", grasp=(412, 655))


def start(bundle, *options):
    return Run(module("twoam_runtime.cli.serve", "--bundle", bundle, "--threads=1", *options))


def test_a_served_bundle_equals_a_loaded_one_across_a_kill_and_a_restart(tiny_bundle):
    observation = random_observation(size=(48, 80))
    with Policy.load(tiny_bundle, threads=1) as local:
        expected = local.predict(observation, COMMAND)
    with start(tiny_bundle, "--bind=tcp://127.0.0.1:0") as first:
        first.expect("auto chose onnxruntime")
        address = first.expect(r"ready on (\S+)")[1]
        with Policy.connect(address) as policy:
            assert (policy.contract, policy.bundle_hash) == (local.contract, local.bundle_hash)
            np.testing.assert_array_equal(
                policy.predict(observation, COMMAND, expected.noise).actions, expected.actions
            )
            with pytest.raises(InputError, match="too long"):
                policy.predict(observation, Command("x " * 900))

            first.process.send_signal(signal.SIGSTOP)
            with ThreadPoolExecutor(1) as pool:
                call = pool.submit(policy.predict, observation, COMMAND)
                assert not wait([call], 0.5).done
                first.process.kill()
                with pytest.raises(Unreachable, match="closed the connection"):
                    call.result(PATIENCE_S)

            first.finish()
            with start(tiny_bundle, f"--bind={address}") as second:
                second.expect("ready on")
                policy.see(observation)
                chunk = policy.predict(observation, COMMAND, expected.noise)
                np.testing.assert_allclose(chunk.actions, expected.actions, atol=1e-5)
                second.process.send_signal(signal.SIGINT)
                assert second.finish() == 130 and "Traceback" not in str(second.lines)
                eventually(policy.dropped)


def test_ctrl_c_ends_a_client_that_waits(tmp_path):
    code = "from twoam.wire import *; from twoam import *; c = Client(input(), Command); print('waiting', flush=True)\n"
    code += "c.call(Command('x'), 600)"
    with Run([sys.executable, "-c", code]) as run:
        run.press(f"ipc://{tmp_path}/nobody")
        run.expect("waiting")
        run.process.send_signal(signal.SIGINT)
        run.expect("KeyboardInterrupt")
        assert run.finish() != 0


def test_the_port_opens_and_ready_is_said_only_after_warm_up(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def load(*_):
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) != 0
        raise TwoamError("the warm-up failed")

    monkeypatch.setattr(Policy, "load", load)
    assert serve.main(["--bundle=any", f"--bind=tcp://127.0.0.1:{port}"]) == 1
    said = capsys.readouterr().err
    assert "the warm-up failed" in said and "ready" not in said


def test_a_second_server_leaves_the_first_its_ipc_address(tmp_path, capsys):
    with serving(Witness(), address=f"ipc://{tmp_path}/policy") as address:
        assert serve.main(["--bundle=missing", f"--bind={address}"]) == 1
        assert "already in use" in capsys.readouterr().err
        with Policy.connect(address) as policy:
            assert policy.bundle_hash == "first"


@pytest.mark.parametrize("protocol", ["twoam", "openpi"])
def test_a_hundred_clients_do_not_evict_an_idle_one_that_came_before(stack, protocol):
    address = stack.enter_context(serving(Witness(), protocol)).replace("ws:", "openpi:")
    robot, crowd = stack.enter_context(Policy.connect(address)), []
    for _ in range(100):
        crowd.append(stack.enter_context(Policy.connect(address)))
        crowd[-1].predict(random_observation(), COMMAND)
    eventually(lambda: any(policy.dropped() for policy in crowd))
    assert not robot.dropped()


def test_a_bad_address_is_reported_before_the_bundle_loads(capsys):
    assert serve.main(["--bundle=missing", "--bind=tcp://0.0.0.0:0"]) == 1
    assert "twoam-keys" in capsys.readouterr().err


@pytest.mark.parametrize("other", [Witness("second"), Witness(rate_hz=10)])
@pytest.mark.parametrize("protocol", ["twoam", "openpi"])
def test_a_server_that_returns_with_another_policy_is_refused(protocol, other):
    with serving(Witness(), protocol) as address:
        policy = Policy.connect(address.replace("ws:", "openpi:"))
    with policy, serving(other, protocol, address):
        eventually(policy.dropped)
        for _ in range(2):
            with pytest.raises(TwoamError, match="now runs another"):
                policy.predict(random_observation(), COMMAND)
    assert not other.calls


@pytest.mark.parametrize("actions", [np.full((16, 8), np.nan), np.zeros((3, 8))])
@pytest.mark.parametrize("protocol", ["twoam", "openpi"])
def test_a_chunk_that_breaks_the_contract_never_reaches_the_caller(protocol, actions):
    broken = Witness()
    broken.predict = lambda *_: Chunk(actions, 0.0)
    with serving(broken, protocol) as address, Policy.connect(address.replace("ws:", "openpi:")) as policy:  # noqa: SIM117
        with pytest.raises(WireError, match=r"NaN|shape"):  # twoam-run latches on this kind.
            policy.predict(random_observation(), COMMAND)


@pytest.mark.parametrize(("error", "kind"), [(InputError, InputError), (TwoamError, RemoteError)])
@pytest.mark.parametrize("protocol", ["twoam", "openpi"])
def test_a_refused_command_can_be_told_from_a_broken_engine(protocol, error, kind):
    failing = Witness()
    failing.predict = Mock(side_effect=error("the cause"))
    with (
        serving(failing, protocol) as address,
        Policy.connect(address.replace("ws:", "openpi:")) as policy,
        pytest.raises(kind, match="the cause"),
    ):
        policy.predict(random_observation(), COMMAND)


def test_the_benchmark_times_both_transports():
    pytest.importorskip("openpi_client")
    samples = transport.measure((32, 48), calls=20)
    assert {name: len(times) for name, times in samples.items()} == {"twoam": 20, "openpi": 20}


@pytest.mark.timing
@pytest.mark.parametrize("size", [(256, 256), (480, 640)])
def test_the_wire_costs_at_most_half_of_openpis_websocket(size):
    samples = transport.measure(size)
    print({name: np.percentile(times, [50, 99]).round().tolist() for name, times in samples.items()})
    assert np.median(samples["twoam"]) <= np.median(samples["openpi"]) / 2


def test_a_client_that_waits_survives_the_servers_trial_of_its_address():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as trial, ThreadPoolExecutor(1) as pool:
        address = f"tcp://127.0.0.1:{trial.bind_to_random_port('tcp://127.0.0.1')}"
        connecting = pool.submit(Policy.connect, address, timeout_s=PATIENCE_S)
        assert trial.poll(PATIENCE_S * 1000)
        context.destroy(linger=0)
        with serving(Witness(), address=address), connecting.result() as policy:
            assert policy.predict(random_observation(), COMMAND).actions.shape == (16, 8)
