"""An Agent and a policy served as one, to clients that send only a task."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.libero_clients import BASE, VIEWS, RobosuiteEnv, openpi_request, paper_goal, paper_request
from support.runs import Run, module
from support.serving import PATIENCE_S, Witness, eventually, random_observation, serving
from support.teacher_policy import TeacherPolicy
from twoam import Command, embodiment
from twoam.embodiment import Gripper, Joints, Pose
from twoam.errors import TwoamError
from twoam.libero import LIBERO
from twoam.spec import Contract
from twoam.steering import Decision
from twoam_runtime import Policy
from twoam_runtime.cli.serve import main
from twoam_runtime.serve.episode import ServedAgent
from twoam_sim import scripted

openpi_client = pytest.importorskip("openpi_client.websocket_client_policy")
vla_eval = pytest.importorskip("vla_eval.connection")
pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used:DeprecationWarning")

UPRIGHT = random_observation().agent_view
TURN = Rotation.from_rotvec([3.0, 0.1, -0.3])
PICK = Command("pick up the bowl", grasp=(100, 650))


def scene(x=0.46, z=0.3, closure=0.0):
    """As robosuite reports it."""
    return dict.fromkeys(VIEWS, UPRIGHT[::-1]) | {
        "robot0_eef_pos": np.array([x, 0.1, z]) + BASE,
        "robot0_eef_quat": TURN.as_quat(),
        "robot0_gripper_qpos": np.array([0.04, -0.04]) * (1 - closure),
    }


class Openpi:
    """Each client's `act` gives the inputs of robosuite's controller that it plays before it asks again."""

    protocol, absolute, ticks = "openpi", False, 5

    def __init__(self, address):
        self.client = openpi_client.WebsocketClientPolicy(address)
        self.close, self.begin = self.client._ws.close, self.client.reset

    def act(self, raw, task="the task", **more):
        self.reply = self.client.infer(openpi_request(raw) | {"prompt": task} | more)
        return self.reply["actions"][: self.ticks]


class Paper(Openpi):
    absolute, ticks = True, 8

    def act(self, raw, task="the task", **more):
        self.reply = self.client.infer(paper_request(raw) | {"prompt": task, "task": task} | more)
        return np.array([paper_goal(action) for action in self.reply["actions"][: self.ticks]])


class VlaEval:
    protocol, absolute, ticks = "vla-eval", False, 1

    def __init__(self, address):
        self.loop, self.connection = asyncio.new_event_loop(), vla_eval.Connection(address, max_retries=1)
        self.loop.run_until_complete(self.connection.connect())

    def begin(self, **task):
        self.loop.run_until_complete(self.connection.start_episode({"task": task}))

    def act(self, raw, task="the task", **more):
        image, wrist, state = openpi_request(raw).values()
        request = {"images": {"agentview": image, "wrist": wrist}, "states": state, "task_description": task}
        request |= {"absolute_action": self.absolute} | more
        self.reply = self.loop.run_until_complete(self.connection.act(request))
        return self.reply["actions"][None]

    def close(self):
        self.loop.run_until_complete(self.connection.close())
        self.loop.close()


class AbsoluteVlaEval(VlaEval):
    absolute = True


def over(*kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


class Agents:
    """Opens Agents that answer with `choose(view)`: a command, None or "done". It keeps the views of each."""

    def __init__(self, choose=lambda view: PICK):
        self.choose, self.views, self.alive = choose, [], weakref.WeakSet()

    def open(self):
        choose, views = self.choose, []

        class Agent:
            def decide(self, view):
                views.append(view)
                choice = choose(view)
                return Decision(view.episode, view.frame, None if choice == "done" else choice, choice == "done")

        self.views.append(views)
        self.alive.add(agent := Agent())
        return agent


@contextmanager
def connected(kind, agents, policy=None, count=1, **options):
    with ExitStack() as stack:
        agent = ServedAgent("test", agents.open, **options)
        address = stack.enter_context(serving(policy or Witness(), kind.protocol, agent=agent))
        clients = [stack.enter_context(closing(kind(address))) for _ in range(count)]
        for client in clients:
            client.begin()
        yield clients if count > 1 else clients[0]


def witness_of(robot):
    policy = Witness()
    policy.contract = Contract.of(robot, image_size=(8, 8))
    return policy


def play(env, client, steps):
    """Returns the arm's state after each."""
    states = []
    while len(states) < steps:
        for action in client.act(env.observe()):
            (env.move_to if client.absolute else env.move)(action)
            states.append(env.world.read().state)
    return np.array(states)


@pytest.mark.parametrize(
    ("kind", "mirrored"), [(Openpi, False), (Openpi, True), (Paper, False), (VlaEval, False), (VlaEval, True)]
)
def test_the_agent_sees_the_standard_forms_whatever_the_client_and_the_policy_have(kind, mirrored):
    agents, policy = Agents(), witness_of(LIBERO) if mirrored else Witness()
    with connected(kind, agents, policy) as client:
        client.act(scene(closure=0.25), "lift it twice")
    [[view]], [(observation, command, *_)] = agents.views, policy.calls
    np.testing.assert_array_equal(view.image, UPRIGHT)
    np.testing.assert_allclose(view.state[[0, 1, 2, 7]], [0.46, 0.1, 0.3, 0.25], atol=1e-6)
    assert Rotation.from_quat(view.state[3:7]).approx_equal(TURN, 1e-5)
    assert (view.instruction, view.frame) == ("lift it twice", 0)
    np.testing.assert_array_equal(next(iter(observation.images.values())), UPRIGHT[:, ::-1] if mirrored else UPRIGHT)
    assert command == Command(PICK.subtask, grasp=(900 if mirrored else 100, 650))
    assert (client.reply["agent"]["mode"], client.reply["agent"]["text"]) == ("moving", PICK.subtask)


def test_without_hints_the_policy_gets_only_the_subtask():
    with connected(Openpi, Agents(), policy := Witness(), hints=False) as client:
        client.act(scene())
        with pytest.raises(RuntimeError, match="Agent gives the points"):
            client.act(scene(), grasp=[1, 2])
    assert [call[1] for call in policy.calls] == [Command(PICK.subtask)]


@pytest.mark.parametrize(("kind", "actions", "ticks"), [(Openpi, None, 5), (Paper, None, 8), (Paper, 16, 16)])
def test_frames_count_the_actions_that_an_openpi_client_plays(kind, actions, ticks):
    with connected(kind, agents := Agents(), actions=actions) as client:
        for _ in range(3):
            client.act(scene())
    assert [view.frame for view in agents.views[0]] == [0, ticks, 2 * ticks]


def test_vla_eval_measures_a_lift_between_rounds_and_needs_images_only_for_a_round():
    heights = [0.3, 0.2, 0.1, 0.15, 0.25]
    with connected(VlaEval, agents := Agents(lambda view: "done" if view.frame else PICK), actions=4) as client:
        for step, z in enumerate(heights + [0.25] * 8):
            client.act(scene(z=z, closure=0.5 * (step >= 2)), **{} if step in (0, 4) else {"images": {}})
        assert client.reply["agent"]["mode"] == "done"
        client.begin()
        with pytest.raises(RuntimeError, match="`images/agentview` is missing"):
            client.act(scene(), images={})
    assert [(view.frame, view.rise_m) for view in agents.views[0]] == [(0, 0), (4, pytest.approx(0.15, abs=1e-6))]


def test_vla_evals_episodes_are_its_messages_and_a_reconnection_does_not_restart_the_count():
    with connected(VlaEval, agents := Agents()) as client:
        client.act(scene(), "3 bowls, 2 times")
        client.begin(suite="libero_mem")
        client.act(scene(), "3 lift the bowl 3 times")
        client.loop.run_until_complete(client.connection.reconnect())
        with pytest.raises(RuntimeError, match="no episode has begun"):
            client.act(scene())
    (first,), (second,) = agents.views
    assert (first.instruction, second.instruction) == ("3 bowls, 2 times", "lift the bowl 3 times")
    assert first.episode != second.episode


def test_an_openpi_client_that_names_its_episodes_is_believed():
    with connected(Openpi, agents := Agents()) as client:
        for x, episode in [(0.4, 1), (0.7, 1), (0.4, 1), (0.4, np.int64(2)), (0.4, np.int64(2))]:
            client.act(scene(x), episode=episode)
        client.act(scene(0.4), "another task", episode=np.int64(2))
    assert list(map(len, agents.views)) == [3, 2, 1]


@pytest.mark.parametrize(
    ("choice", "states", "rounds"),
    [
        (PICK, [{}, {"x": 0.7}, {"x": 0.47}], [2, 1]),
        (PICK, [{}, {"x": 0.47, "z": 0.28}, {"x": 0.8}, {"x": 0.6}], [4]),
        (None, [{}, {}, {}, {"x": 0.47}], [3, 1]),
    ],
    ids=["a jump to the start", "a jump elsewhere is no reset", "a small jump of an arm at rest"],
)
def test_openpi_has_a_new_episode_when_the_arm_is_back_at_its_start_unasked(choice, states, rounds):
    with connected(Paper, agents := Agents(lambda view: choice)) as client:
        for state in states:
            client.act(scene(**state))
    assert list(map(len, agents.views)) == rounds


def test_a_hand_that_is_open_at_the_start_though_it_was_held_shut_has_been_reset():
    with connected(Paper, agents := Agents(lambda view: None)) as client:
        for closure in (0.5, 0.5, 0.0):
            client.act(scene(closure=closure))
    assert list(map(len, agents.views)) == [2, 1]


@over(Openpi, Paper)
def test_one_openpi_connection_and_one_prompt_get_a_new_agent_for_each_episode(kind):
    opened, policy = [], TeacherPolicy(None)

    def open_scripted():
        opened.append(policy.world.steps)
        return scripted.open_agent(policy.world.agent_options)

    with connected(kind, SimpleNamespace(open=open_scripted), policy) as client:
        for layout, steps in enumerate([50, 160, 20]):  # The first is cut short with the arm on its way.
            with closing(RobosuiteEnv(task=1, episode=layout, image_size=16, blank_images=True)) as env:
                policy.world = env.world
                play(env, client, steps)
                assert (client.reply["agent"]["mode"] == "done") == env.world.score.strict == (layout == 1)
    assert opened == [0, 0, 0]


@over(Openpi, Paper, VlaEval, AbsoluteVlaEval)
def test_with_no_command_the_arm_stays_put_and_keeps_what_it_holds(kind):
    with closing(RobosuiteEnv(task=9, image_size=16, blank_images=True)) as env:
        teacher = scripted.open_agent(env.world.agent_options)
        agents = Agents(lambda view: command if (command := teacher.decide(view).command).grasp else None)
        with connected(kind, agents, TeacherPolicy(env.world)) as client:
            while not agents.views or client.reply["agent"]["mode"] == "moving":
                stopped = env.world.read().state
                play(env, client, 1)
            states = play(env, client, 40)
        assert stopped[7] < 0.5  # The cheese is so wide that the fingers look more open than closed.
        assert env.world.truth().lifted("cream_cheese_1")
    assert np.linalg.norm(states[-20:, :3] - stopped[:3], axis=1).max() < 0.003
    assert Rotation.from_quat(states[-1, 3:7]).approx_equal(Rotation.from_quat(stopped[3:7]), 0.01)


@pytest.mark.parametrize(("closure", "grip"), [(0.0, -1), (0.3, 1)], ids=["before it closes", "after"])
def test_a_hold_keeps_the_grip_that_had_played_of_a_delta_policys_chunk(closure, grip):
    policy = witness_of(LIBERO)
    predict = policy.predict

    def closing_late(*arguments):
        chunk = predict(*arguments)
        chunk.actions[:, 6] = np.where(np.arange(16) < 4, -1, 1)
        return chunk

    policy.predict = closing_late
    with connected(Openpi, Agents(lambda view: "done" if view.frame else PICK), policy) as client:
        client.act(scene())
        np.testing.assert_allclose(client.act(scene(closure=closure)), [[0] * 6 + [grip]] * 5, atol=1e-6)
        sagged = client.act(scene(z=0.299, closure=closure))[0]
    np.testing.assert_allclose(sagged, [0, 0, 0.02, 0, 0, 0, grip], atol=1e-4)


JOINTS = np.linspace(-1, 1, 7)


@pytest.mark.parametrize(
    ("part", "state", "still"),
    [
        (Joints(count=7), JOINTS, JOINTS),
        (Joints(count=7, mode="velocity"), JOINTS, np.zeros(7)),
        (Pose(mode="delta", rotation="wxyz"), [0.4, 0, 0.3, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0]),
    ],
)
def test_every_form_of_action_can_hold(part, state, still):
    robot = embodiment.Embodiment(state=(part.standard, Gripper()), action=(part, Gripper()))
    request = dict.fromkeys(["observation/agent_view", "observation/wrist_view"], UPRIGHT)
    with connected(Openpi, Agents(lambda view: None), witness_of(robot)) as client:
        reply = client.client.infer(request | {"observation/state": np.append(state, 0.4), "prompt": "wait"})
    np.testing.assert_allclose(reply["actions"], [[*still, 0.4]] * 16, atol=1e-6)


@over(Openpi, VlaEval)
def test_a_slow_agent_holds_up_no_other_client_and_each_has_its_own_memory(kind):
    thinking, may_answer = threading.Event(), threading.Event()

    def choose(view):
        if view.instruction == "slow":
            thinking.set()
            assert may_answer.wait(PATIENCE_S)
        return Command(view.instruction)

    with connected(kind, agents := Agents(choose), policy := Witness(), count=2) as (slow, quick):
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(slow.act, scene(), "slow")
            assert thinking.wait(PATIENCE_S)
            quick.act(scene(), "quick")
            may_answer.set()
            answer.result()
        assert len({views[0].episode for views in agents.views}) == len(agents.alive) == 2
    assert [call[1].subtask for call in policy.calls] == ["quick", "slow"]


def test_the_server_stops_while_an_agent_hangs():
    thinking, released = threading.Event(), threading.Event()

    def hang(view):
        thinking.set()
        released.wait()

    with ThreadPoolExecutor(1) as pool:
        agent = ServedAgent("hung", Agents(hang).open)
        try:
            with serving(Witness(), "openpi", agent=agent) as address:
                answer = pool.submit(Openpi(address).act, scene())
                assert thinking.wait(PATIENCE_S)
        finally:
            released.set()
        assert answer.exception(PATIENCE_S)


@over(Openpi, VlaEval)
def test_an_agent_goes_with_its_episode_and_its_connection(kind):
    agents = Agents()
    with serving(Witness(), kind.protocol, agent=ServedAgent("test", agents.open)) as address:
        with closing(kind(address)) as client:
            client.begin()
            for task in ("one", "two", "three"):
                client.act(scene(), task)
            assert len(agents.alive) == 1
        eventually(lambda: gc.collect() >= 0 and not agents.alive)


@over(Openpi, VlaEval)
def test_a_failed_round_is_tried_again_and_a_broken_agent_is_an_error(kind):
    def choose(view):
        if view.instruction == "never" or len(agents.views[-1]) < 3:
            raise TwoamError("the VLM is down")
        return PICK

    with connected(kind, agents := Agents(choose), policy := Witness()) as client:
        client.act(scene())
        with pytest.raises(RuntimeError, match="the Agent failed: the VLM is down"):
            client.act(scene(), "never")
    assert len(policy.calls) == 1


def test_twoams_own_client_is_told_that_this_is_not_the_bundle_alone():
    with serving(Witness(max_pinned=4), "openpi", agent=ServedAgent("test", Agents().open)) as address:  # noqa: SIM117
        with Policy.connect(address.replace("ws", "openpi")) as policy:
            assert policy.predict(random_observation(), "the task").actions.shape == (16, 8)
    assert "under the test Agent" in policy.description
    assert (policy.bundle_hash, policy.contract.takes_hints, policy.contract.max_pinned) == ("", False, 0)


def test_a_question_holds_the_arm_and_reaches_the_client_and_the_log_once():
    class Asking:
        def decide(self, view):
            return Decision(view.episode, view.frame, question="the bowl is gone")

    log = []
    with connected(Openpi, SimpleNamespace(open=Asking), policy := Witness(), log=log.append) as client:
        for _ in range(3):
            np.testing.assert_allclose(client.act(scene()), [[0] * 6 + [-1]] * 5, atol=1e-6)
    assert client.reply["agent"]["mode"] == "waiting" and "the bowl is gone" in client.reply["agent"]["text"]
    assert len(log) == 2 and "the bowl is gone" in log[1] and not policy.calls


def test_twoam_serve_takes_an_agent_by_name(tiny_bundle, capsys):
    options = [f"--bundle={tiny_bundle}", "--agent=Instruction", "--protocol=vla-eval", "--bind=ws://127.0.0.1:0"]
    assert main([*options, "--actions=17"]) == 1
    assert "chunks have 16" in capsys.readouterr().err
    with Run(module("twoam_runtime.cli.serve", *options, "--set=instruction=wipe it", "--threads=1")) as server:
        with closing(VlaEval(server.expect(r"ready on (\S+)")[1])) as client:
            client.begin()
            assert client.act(scene()).shape == (1, 7)
        server.expect(f"episode {client.reply['agent']['episode']} began: the task")
    assert client.reply["agent"]["text"] == "wipe it"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--agent=scripted --protocol=openpi", "reads the truth"),
        ("--agent=tcp://127.0.0.1:1 --protocol=openpi", "one memory for all"),
        ("--agent=vlm", "Add --protocol openpi"),
        ("--agent=vlm --protocol=gr00t", "the gr00t protocol keeps none"),
        ("--agent=vml --protocol=openpi", "no agent is called"),
        ("--agent=vlm --protocol=openpi --set=timeout=3", "timeout_s"),
        ("--dialect=klingon --protocol=openpi", "no dialect is called"),
        ("--plan=absent.toml --vlm=http://127.0.0.1:1/v1 --protocol=openpi", "absent.toml"),
        ("--actions=8 --protocol=openpi", "--agent local"),
    ],
)
def test_what_cannot_work_is_refused_before_the_bundle_loads(options, message, capsys):
    assert main(["--bundle=absent", "--bind=ws://127.0.0.1:0", *options.split()]) == 1
    assert message in capsys.readouterr().err
