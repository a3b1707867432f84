"""Run twoam-run in real time while its server and its Agent are killed and frozen at random, then audit the run."""

import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import product

import click
import numpy as np
import psutil

from support.runs import Run, audit, ideal_run, only_recording
from twoam import cli
from twoam_runtime.recording import Recording

INJURIES = list(product(["killed", "frozen"], ["policy", "agent"]))
TIMEOUT_S = 2.0
"""A freeze that outlasts a request's timeout makes the supervisor replace the process, and a shorter one does not."""
RECOVERY_S = 300.0
"""Enough for a restart on a machine that is busy with other work. The figures give the real times."""
MAX_GROWTH = 0.05


def wait_until(run, condition):
    deadline = time.monotonic() + RECOVERY_S
    while not (result := condition()):
        assert time.monotonic() < deadline and run.process.poll() is None, "\n".join(["stuck:", *run.lines[-30:]])
        time.sleep(0.1)
    return result


def news(run, since=0):
    """The last thing said about the arm."""
    lines = reversed(run.lines[since:])
    return next((line for line in lines if line.startswith(("moving", "hold", "fault", "operator"))), "")


def wait_until_moving(run, latches):
    """Stands in for the operator, who reads a latched fault, resets and resumes."""
    while wait_until(run, lambda: re.match("moving|fault.*", news(run)))[0] != "moving":
        latches.append(news(run))
        mark = len(run.lines)
        run.press("reset", "resume")
        wait_until(run, partial(news, run, mark))


def injure(run, how, peer, rng):
    child, mark = wait_until(run, lambda: run.children().get(peer)), len(run.lines)
    with suppress(psutil.NoSuchProcess):
        if how == "killed":
            child.kill()
            wait_until(run, lambda: any(line.endswith("is restarting") for line in run.lines[mark:]))
        else:
            child.suspend()
            time.sleep(rng.uniform(0.1, 2 * TIMEOUT_S))
            child.resume()


def own_memory(process):
    """Without the pages of libraries, which a busy kernel takes back, and which could so hide a leak."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def soak(bundle, folder, seconds, injuries, seed=0, strict_ticks=True):
    """Returns the figures and the problems."""
    rng, done, latches, memory = random.Random(seed), [], [], []
    settings = [f"policy.timeout_s={TIMEOUT_S}", f"agent.timeout_s={TIMEOUT_S}", "recording.view_hz=1"]
    settings += ["limits.tick_gap_s=0.2"] * strict_ticks
    with Run(ideal_run(f"--bundle={bundle}", "--say=go", *(f"--set={s}" for s in settings)), folder) as run:
        run.expect("the arm is held")
        run.press("resume")
        wait_until_moving(run, latches)
        began, process = time.monotonic(), psutil.Process(run.process.pid)
        plan = (INJURIES * injuries)[:injuries]
        for due_s, (how, peer) in zip(np.linspace(0, seconds, injuries + 1), rng.sample(plan, injuries), strict=False):
            time.sleep(max(began + due_s - time.monotonic(), 0) + rng.random() / 2)
            injure(run, how, peer, rng)
            done.append((how, peer, time.monotonic()))
            wait_until_moving(run, latches)
            memory.append(own_memory(process))
            print(f"{len(done)}/{injuries}: {how} the {peer}; {memory[-1] / 1e6:.1f} MB", file=sys.stderr, flush=True)
        time.sleep(max(began + seconds - time.monotonic(), 4))  # A chunk that the guard slows lasts up to 2.5 s.
        wait_until_moving(run, latches)
        memory.append(own_memory(process))
        run.children()
        run.press("quit")
        problems = [f"twoam-run ended with status {status}" for status in [run.finish()] if status]
        problems += [f"{child} was orphaned" for child in run.survivors()]
        ended = time.monotonic()

    path = only_recording(folder)
    # The host is the same, so its monotonic clock is too.
    records = (entry.record for entry in Recording(path).entries("none"))
    fresh_s = [r.inputs.now_s for r in records if r.inputs.chunk and r.outputs.mode == "moving"] + [np.inf]
    recoveries_s = [fresh_s[np.searchsorted(fresh_s, time_s + 0.1)] - time_s for *_, time_s in done]
    warm = memory[len(memory) // 10]
    growth = max(memory[len(memory) // 10 :]) / warm - 1
    problems += audit(path)
    problems += [f"no recovery after {event}" for event, s in zip(done, recoveries_s, strict=True) if s > RECOVERY_S]
    problems += [f"memory grew by {growth:.1%} after warm-up"] * (growth > MAX_GROWTH)
    figures = {
        "minutes": round((ended - began) / 60, 1),
        "injuries": dict(Counter(f"{peer} {how}" for how, peer, _ in done)),
        "restarts": sum(line.startswith("the ") and line.endswith("is restarting") for line in run.lines),
        "seconds to a fresh chunk, median and longest": np.percentile(recoveries_s, [50, 100]).round(2).tolist(),
        "latched faults": latches,
        "memory": f"{warm / 1e6:.1f} MB after warm-up, and {growth:.1%} more at most",
        "closing lines": "\n" + "\n".join(run.lines[-9:-2]),
    }
    return figures, problems


@cli.command("python -m support.soak")
@click.option("--bundle", required=True, type=os.path.abspath, metavar="DIR")
@click.option("--minutes", default=60.0)
@click.option("--injuries", default=220)
@click.option("--seed", default=0)
def main(bundle, minutes, injuries, seed):
    """Soak twoam-run in faults, and print its figures and problems."""
    with tempfile.TemporaryDirectory() as scratch:
        figures, problems = soak(bundle, scratch, minutes * 60, injuries, seed)
    print(*(f"{name}: {value}" for name, value in figures.items()), *problems[:50] or ["no problems"], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
