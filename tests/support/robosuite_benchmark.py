"""vla-eval's own LIBERO-Mem benchmark on hf-libero, with the official task files and start states.

That benchmark expects LIBERO-Mem's fork of LIBERO. `Official` adds what the fork would, and plays to the horizon.
Importing LIBERO changes the process that does it, so only slow tests use this.
"""

import asyncio
import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support.libero_mem import CHECKOUT
from twoam_sim.assets import find_assets
from twoam_sim.build import import_libero
from twoam_sim.evaluate import Outcome
from twoam_sim.layouts import FIRST_UNSEEN_ROW, official_layouts
from twoam_sim.physics import SETTLING_STEPS
from twoam_sim.scoring import Scorer
from twoam_sim.tasks import CENTER, TASKS

# isort: split
# After twoam's choice of OpenGL, since vla-eval makes one too.
from vla_eval.benchmarks.libero.benchmark import LIBERO_ENV_RESOLUTION
from vla_eval.benchmarks.libero_mem.benchmark import LIBEROMemBenchmark
from vla_eval.connection import Connection
from vla_eval.runners import SyncEpisodeRunner

PROBLEMS = CHECKOUT / "libero/libero/bddl_files/libero_mem"


class Suite:
    """The fork's `libero_mem` suite. Episode 0 is the first start state that has no demonstration."""

    n_tasks = len(TASKS)

    def get_task(self, index):
        from libero.libero.benchmark import grab_language_from_filename

        [path] = PROBLEMS.glob(f"KITCHEN_SCENE1_{index + 1}_*.bddl")
        return SimpleNamespace(language=grab_language_from_filename(path.name), path=path)

    def get_task_init_states(self, index):
        return official_layouts(CHECKOUT, TASKS[index + 1].scene)[FIRST_UNSEEN_ROW:]


class Official(LIBEROMemBenchmark):
    def __init__(self, absolute, draw_every, **asked_by_server):
        """robosuite draws on each `draw_every`-th step until the Agent is done, or with None, on every step."""
        super().__init__(num_steps_wait=SETTLING_STEPS, **asked_by_server)
        self.absolute_action, self.draw_every = absolute, draw_every
        self._task_suite, self._drawing = Suite(), False
        _import_libero()

    def reset(self, task):
        if self._current_task_id != task["task_id"]:
            self.cleanup()
            self._env, self._current_task_id = self._open(task["task_obj"].path), task["task_id"]
        np.random.seed(task["episode_idx"])  # It places the cabinet, which no start state records.
        self.robot.gripper.current_action = np.zeros(2)  # Only a hard reset would.
        self._recorder._next_step = 0  # vla-eval 0.8.0's LIBERO-Mem reads it, and its null recorder has none.
        self.actions, self.done_step, self._steps = [], None, -SETTLING_STEPS
        return super().reset(task)

    def step(self, action):
        if self.done_step is None and action["agent"]["mode"] == "done":
            self.done_step = self._steps
        self.actions.append(action["actions"])
        return super().step(action)

    def make_obs(self, raw_obs, task):
        """A picture that was not drawn is left out, so the server would refuse the step if it needed one."""
        observation = super().make_obs(raw_obs, task) | {"absolute_action": self.absolute_action}
        return observation if self._drawing else observation | {"images": {}}

    def check_done(self, step_result):
        """Strict success is judged at the horizon, where vla-eval would stop at the first success."""
        return False

    @property
    def robot(self):
        return self._env.robots[0]

    def _open(self, path):
        from libero.libero.envs import OffScreenRenderEnv

        sides = dict.fromkeys(["camera_heights", "camera_widths"], LIBERO_ENV_RESOLUTION)
        env = OffScreenRenderEnv(bddl_file_name=str(path), hard_reset=False, **sides)
        env.reset_from_xml_string(env.sim.model.get_xml())  # As the official evaluation does, for its masses.
        problem, step, render = env.env, env.step, env.sim.render

        def holds(move):
            if "basket" in move.place:
                return problem._eval_predicate(["in", move.item, f"{move.place}_contain_region"])
            return problem._eval_predicate(["on", move.item, "kitchen_table_" * (move.place == CENTER) + move.place])

        def reset_subgoal_progress():
            self.scorer = Scorer(TASKS[self._current_task_id + 1])

        def check_success(inc=False):
            if inc:
                self.scorer.step(holds)
            return False

        def counted_step(action):
            self._steps += 1
            is_read = self.done_step is None and self._steps >= 0 and self._steps % (self.draw_every or 1) == 0
            self._drawing = is_read or self.draw_every is None
            return step(action)

        def render_if_read(**view):
            """The cameras' observables still sample when they would, which is just before a step ends."""
            return render(**view) if self._drawing else np.zeros((view["height"], view["width"], 3), np.uint8)

        problem.reset_subgoal_progress, problem._check_success = reset_subgoal_progress, check_success
        env.step, env.sim.render = counted_step, render_if_read
        return env


@functools.cache
def _import_libero():
    settings = tempfile.TemporaryDirectory()
    import_libero(Path(settings.name), find_assets())
    return settings  # The cache keeps it until the process ends.


def run(address, episodes, absolute, draw_every, max_steps=None):
    """Each task and episode through vla-eval's connection and runner. Yields the benchmark as each one ends."""
    loop, connection = asyncio.new_event_loop(), Connection(address, timeout=600, max_retries=1)
    loop.run_until_complete(connection.connect())
    benchmark = Official(absolute, draw_every, **connection.server_info["observation_params"])
    try:
        for number, episode in episodes:
            task = benchmark.get_tasks()[number - 1] | {"episode_idx": episode}
            steps = max_steps or TASKS[number].horizon
            loop.run_until_complete(SyncEpisodeRunner().run_episode(benchmark, task, connection, max_steps=steps))
            yield benchmark
    finally:
        benchmark.cleanup()
        loop.run_until_complete(connection.close())
        loop.close()


def score(address, results, absolute, draw_every, episodes):
    for (task, episode), ended in zip(episodes, run(address, episodes, absolute, draw_every), strict=True):
        outcome = Outcome(task=task, episode=episode, score=ended.scorer.score, done_step=ended.done_step)
        results.add(outcome, [], 0)
        print(f"{outcome.name}: {outcome.score}", flush=True)
