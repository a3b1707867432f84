"""twoam-eval: score a policy on LIBERO-Mem."""

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec.structs import replace

from twoam.cli import NATURAL, POSITIVE, command, exclusive, keys_option, say
from twoam.errors import InputError
from twoam_agent.options import vlm_options
from twoam_sim.tasks import TASKS, find_task

if TYPE_CHECKING:
    from twoam.spec import Contract
    from twoam_sim.evaluate import Conditions, PolicySource

EPISODES, PAPER_EPISODES, MAX_EPISODES = 20, 120, 10_000
PAPER_ACTIONS, PAPER_IMAGE_SIZE = 16, 256
MAX_DELAY_MS = 60_000
WORKER_BYTES = 800 << 20
"""What a process needs beside the model."""


def _tasks(text: str) -> list[int]:
    if not re.fullmatch(r"\s*t?\d{1,4}\s*(,\s*t?\d{1,4}\s*)*", text, re.IGNORECASE):
        raise click.BadParameter(f"must be task numbers such as 1,3,8, not {text}")
    return sorted(set(map(int, re.findall(r"\d+", text))))


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter(f"must be K/N with K from 1 to N, such as 2/4, not {text}")
    return int(found[1]), int(found[2])


def _milliseconds(text: str) -> float:
    """Click's own range would let NaN through."""
    if not re.fullmatch(r"\d+(\.\d*)?", text) or float(text) > MAX_DELAY_MS:
        raise click.BadParameter(f"must be from 0 to {MAX_DELAY_MS} milliseconds, not {text}")
    return float(text)


@command("twoam-eval")
@click.option("--bundle", metavar="DIR", help="load this bundle in each process")
@click.option("--policy", metavar="ADDRESS", help="or share a running twoam-serve, or an openpi://HOST:PORT")
@click.option("--config", type=Path, metavar="FILE", help="a twoam.toml, of which only [policy] is read")
@keys_option
@click.option("--agent", type=str.lower, default="scripted", metavar="NAME", help="scripted, local, vlm, instruction…")
@click.option("--plan", metavar="FILE", help="stages that you wrote, for the local Agent or a VLM")
@click.option("--eyes", metavar="FILE", help="the local Agent's eyes (default: those that ship)")
@click.option("--tasks", type=_tasks, default=",".join(map(str, TASKS)), metavar="1,3,8")
@click.option("--episodes", type=click.IntRange(1, MAX_EPISODES), metavar="N", help="a task (20; with --paper, 120)")
@click.option("--seed", type=NATURAL, default=0, metavar="N", help="of layouts, the hints' bias and the policy's noise")
@click.option("--layouts", type=Path, metavar="DIR", help="use the official unseen layouts in this LIBERO-Mem checkout")
@click.option("--paper", is_flag=True, help="follow the 2AM authors' protocol, on every start state in --layouts")
@click.option("--disturb", is_flag=True, help="knock the object from the hand once, and lengthen the horizon")
@click.option("--no-hints", is_flag=True, help="give the policy subtasks without points")
@click.option("--blank-images", is_flag=True, help="show black images")
@click.option("--hint-bias", type=float, metavar="SIGMA", help="the scripted Agent's error, out of 1000 (default: 15)")
@click.option("--real-time", is_flag=True, help="let the world run on while the policy and the Agent work")
@click.option(
    "--delay-ms", type=_milliseconds, default="0", metavar="MS", help="of each inference; implies --real-time"
)
@click.option("--agent-delay-ms", type=_milliseconds, default="0", metavar="MS", help="the same for each Agent round")
@click.option("--actions", type=POSITIVE, metavar="N", help="how many of a chunk's play in lockstep (default: its own)")
@click.option("--image-size", default=256, metavar="PX", help="of the rendered views")
@click.option(
    "--stock-look/--light-look", default=None, help="LIBERO's full meshes, or lighter ones (default: by policy)"
)
@click.option("--json", type=Path, metavar="FILE", help="also write the report here")
@click.option("--out", type=Path, metavar="DIR", help="keep results and videos here, and resume (default: under runs/)")
@click.option("--videos", type=NATURAL, default=2, metavar="N", help="failures to film for each task")
@click.option("--jobs", type=POSITIVE, metavar="N", help="processes (default: one a core, as memory allows)")
@click.option("--shard", type=_shard, default="1/1", metavar="K/N", help="run the K-th of N shares of the episodes")
@vlm_options
def main(
    bundle: str | None,
    policy: str | None,
    config: Path | None,
    keys: str | None,
    tasks: list[int],
    episodes: int | None,
    json: Path | None,
    out: Path | None,
    videos: int,
    jobs: int | None,
    shard: tuple[int, int],
    **given: Any,
) -> None:
    """Score a policy on the ten LIBERO-Mem tasks."""
    exclusive("--bundle", "--policy", required=config is None)
    episodes = episodes or (PAPER_EPISODES if given["paper"] else EPISODES)
    wanted = [(find_task(task).number, episode) for episode in range(episodes) for task in tasks]
    if shard[1] > len(wanted):
        raise InputError(f"{len(wanted)} episodes cannot make {shard[1]} shards. Ask for fewer shards")
    if json is not None and json.is_dir():
        raise InputError(f"--json {json} is a folder. Name a file")

    from twoam_sim.evaluate import Results, play_in_worker, was_begun, write_json
    from twoam_sim.parallel import each
    from twoam_sim.report import print_report, summarise
    from twoam_sim.robot import needs_stock_look

    source = _source(bundle, policy, keys, config)
    contract, identity = _identify(source)
    source, jobs = _shared_out(source, jobs, len(wanted))
    conditions = _conditions(identity, tasks, episodes, **given)
    # Without the option, a run that was begun with the lighter meshes goes on with them.
    if given["stock_look"] is None and needs_stock_look(contract) and not was_begun(conditions, wanted, out):
        conditions = replace(conditions, world=replace(conditions.world, stock_look=True))
    results = Results(conditions, wanted, out)
    known = results.known()
    if "server" in identity:
        say(f"An openpi server does not identify its weights. While they stay the same, --out {results.folder} resumes")
    if known:
        say(f"Resuming: {results.folder} has {len(known)} of the {len(wanted)} episodes")
    missing = [which for which in wanted[shard[0] - 1 :: shard[1]] if which not in known]
    for outcome, footage in each(functools.partial(play_in_worker, conditions, source), missing, jobs, "Episodes"):
        results.add(outcome, footage, videos)

    outcomes = list(results.known().values())
    report = summarise(conditions, outcomes, len(wanted))
    print_report(report)
    for path in filter(None, (results.report if len(outcomes) == len(wanted) else None, json)):
        write_json(path, report)
    say(f"Results, and videos of failures, are in {results.folder}")


def _source(bundle: str | None, address: str | None, keys: str | None, path: Path | None) -> "PolicySource":
    """The options come before the config."""
    from twoam_runtime.run import config
    from twoam_sim.evaluate import PolicySource

    policy = config.PolicyConfig() if path is None else config.load(path).policy
    if bundle is None and address is None:
        bundle, address = policy.bundle, policy.address
    if bundle is None and address is None:
        raise InputError(f"{path} names no policy. Give --bundle or --policy")
    declared = policy.openpi is not None and (address or "").strip().lower().startswith("openpi")
    source = PolicySource(
        bundle=bundle,
        address=address,
        keys=keys or policy.keys,
        threads=policy.threads,
        engine=policy.engine,
        declaration=msgspec.json.encode(policy.openpi) if declared else None,
    )
    return replace(source, timeout_s=policy.timeout_s or source.timeout_s)


def _identify(source: "PolicySource") -> tuple["Contract", dict[str, Any]]:
    """The policy's contract, and those of the conditions that tell it from any other."""
    from twoam.bundle import Bundle

    if source.address is None:
        bundle = Bundle.open(Path(source.bundle or ""))
        return bundle.manifest.spec.contract, {"bundle_hash": bundle.hash}
    with source.open() as policy:
        identity: dict[str, Any] = {"bundle_hash": policy.bundle_hash}
    if not policy.bundle_hash:
        identity["server"] = policy.description
    if source.declaration is not None:
        embodiment = msgspec.json.decode(msgspec.json.encode(policy.contract.embodiment))  # As it will be read back.
        identity["declaration"] = msgspec.json.decode(source.declaration) | {"embodiment": embodiment}
    return policy.contract, identity


def _shared_out(source: "PolicySource", jobs: int | None, episodes: int) -> tuple["PolicySource", int]:
    """The source with its share of threads, and how many processes can use it."""
    import psutil

    from twoam.bundle import Bundle
    from twoam_sim.parallel import cores

    model_bytes, most = 0, cores()
    if source.address is None:
        bundle = Bundle.open(Path(source.bundle or ""), verify=False)
        model_bytes = sum((bundle.folder / name).stat().st_size for name in bundle.manifest.files)
        if bundle.manifest.device != "cpu" and jobs is None:
            most = 1
            say("One process, as each would load the model onto the GPU. To use more, share it: twoam-serve, --policy")
    fit = psutil.virtual_memory().available // (WORKER_BYTES + 2 * model_bytes)
    jobs = min(jobs or max(1, min(most, fit)), episodes)
    threads = 1 if model_bytes < WORKER_BYTES // 8 else max(1, cores() // jobs)  # Threads only slow a small model.
    return replace(source, threads=source.threads or threads), jobs


def _conditions(
    identity: dict[str, Any],
    tasks: list[int],
    episodes: int,
    *,
    agent: str,
    seed: int,
    layouts: Path | None,
    paper: bool,
    disturb: bool,
    no_hints: bool,
    blank_images: bool,
    real_time: bool,
    delay_ms: float,
    agent_delay_ms: float,
    actions: int | None,
    image_size: int,
    stock_look: bool | None,
    **for_agent: Any,
) -> "Conditions":
    """The options as conditions. Mistakes in them end here, before any episode runs."""
    from twoam.config import convert
    from twoam_runtime.control.rules import Pacing
    from twoam_sim.agents import agent_files, agent_options
    from twoam_sim.evaluate import Conditions
    from twoam_sim.robot import LiberoOptions, official_layout

    options = agent_options(agent, not no_hints, **for_agent)
    real_time = bool(real_time or delay_ms or agent_delay_ms)
    if real_time and actions:
        raise InputError("--actions is for lockstep. In real time the schedule decides")
    if paper:
        if layouts is None:
            raise InputError("--paper needs the official start states. Give --layouts a checkout of LIBERO-Mem")
        if stock_look is False or image_size != PAPER_IMAGE_SIZE or actions not in (None, PAPER_ACTIONS):
            raise InputError("--paper sets the look, the image size and the actions a chunk. Leave those options out")
        stock_look, actions = True, None if real_time else PAPER_ACTIONS
    shown = {"seed": seed, "image_size": image_size, "stock_look": bool(stock_look), "blank_images": blank_images}
    protocol = {name: True for name, chosen in (("paper", paper), ("disturb", disturb)) if chosen}
    world = convert(shown | protocol | {"layouts": layouts and str(layouts)}, LiberoOptions, "--image-size")
    if layouts:
        for task in tasks:
            official_layout(replace(world, task=task, episode=episodes - 1))
    return Conditions(
        **identity,
        agent=agent,
        agent_options=options,
        agent_files=agent_files(agent, options) or msgspec.UNSET,
        hints=not no_hints,
        world=world,
        pacing=Pacing(lockstep=not real_time, lockstep_actions=actions),
        policy_delay_ms=delay_ms,
        agent_delay_ms=agent_delay_ms,
    )
