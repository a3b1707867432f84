"""Coverage-guided fuzzing of twoam's parsers, in process: `make fuzz`.

An input that breaks one is written to tests/fuzz/found/, where the ordinary tests replay it from then on.
"""

import json
import math
import os
import random
import resource
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import msgpack

HERE = Path(__file__).resolve().parent
NAMES = ["wire", "peers", "manifest", "reply"]
MEMORY_MB = 512
ODD_VALUES = [None, True, 0, -1, 1001, 2**31, 2**64 - 1, 1e39, math.nan, math.inf, "", " ", "../x", "|O", "<f2", "\0\n"]
ODD_VALUES += ["\ud800", "x" * 3000, [], {}, [[]], [0, 0], [2**31] * 3, [[1], [1, 2]], {"": None}, b"", b"\xff" * 8]


def mutate_structure(name, data, rng):
    """`data` with one value replaced, moved or removed. A flipped byte seldom gets past the syntax."""
    load, dump = (msgpack.unpackb, msgpack.packb) if name in ("wire", "peers") else (json.loads, json.dumps)
    prefix = data[:2] if name == "wire" else b""
    try:
        root = [load(data[len(prefix) :])]
        places, containers = [], [root]
        for container in containers:
            for key in container if isinstance(container, dict) else range(len(container)):
                places.append((container, key))
                containers += [container[key]] * isinstance(container[key], dict | list)
        (container, key), (other, other_key) = rng.choices(places, k=2)
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = rng.choice(ODD_VALUES) if rng.random() < 0.7 else load(dump(other[other_key]))
        text = dump(root[0])
    except (ValueError, TypeError, IndexError, RecursionError):
        return None
    return prefix + (text.encode() if isinstance(text, str) else text)


def fuzz(name, seconds, corpus):
    import atheris

    sys.path.insert(0, str(HERE.parent))
    # The libraries that parse for us are compiled code. Their Python halves and our own modules give the coverage.
    with atheris.instrument_imports(include=["twoam", "twoam_agent", "twoam_runtime", "support", "PIL"]):
        from support.fuzz_targets import TARGETS
    target, seeds = TARGETS[name]
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    # libFuzzer watches resident memory. This also catches a huge allocation whose pages are never touched.
    resource.setrlimit(resource.RLIMIT_AS, (4 * MEMORY_MB << 20,) * 2)

    def mutate(data, max_size, seed):
        mutant = mutate_structure(name, data, random.Random(seed)) if seed % 2 else None
        return atheris.Mutate(data, max_size) if mutant is None else mutant[:max_size]

    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about the overflows that the parsers go on to refuse.
    flags = {"max_total_time": seconds, "rss_limit_mb": MEMORY_MB, "timeout": 60, "max_len": 16384, "verbosity": 0}
    flags["report_slow_units"] = 60  # At this priority, a busy machine stalls any input for seconds.
    flags |= {"print_final_stats": 1, "artifact_prefix": f"{HERE / 'found' / name}-"}
    atheris.Setup(
        [name, str(corpus), *(f"-{key}={value}" for key, value in flags.items())], target, custom_mutator=mutate
    )
    atheris.Fuzz()


def run_child(name, seconds, corpus):
    command = [sys.executable, __file__, "--child", f"--seconds={seconds}", f"--corpus={corpus}", "--only", name]
    log, environment = corpus / f"{name}.log", os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with log.open("w") as file:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=file, stderr=file, env=environment).pid, 0)
    executions = log.read_text(errors="replace").partition("number_of_executed_units:")[2].split() or ["?"]
    print(
        f"{name}: {f'FAILED, see {log}' if status else 'passed'}; {executions[0]} executions, "
        f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds, peak {usage.ru_maxrss >> 10} MB",
        flush=True,
    )
    return not status


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--only", type=click.Choice(NAMES), multiple=True, default=NAMES, help="may be repeated")
@click.option("--seconds", default=600, help="for each target")
@click.option("--jobs", default=os.cpu_count(), help="how many run side by side")
@click.option("--corpus", type=Path, default=HERE.parents[1] / "build" / "fuzz", help="kept between runs")
@click.option("--child", is_flag=True, hidden=True)
def main(only, seconds, jobs, corpus, child):
    """Fuzz twoam's parsers."""
    if child:
        sys.exit(fuzz(only[0], seconds, corpus / only[0]))
    os.nice(19)
    (HERE / "found").mkdir(exist_ok=True)
    corpus.mkdir(parents=True, exist_ok=True)
    print(f"Fuzzing {', '.join(only)} for {seconds} s under {MEMORY_MB} MB each", flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        sys.exit(not all(list(pool.map(lambda name: run_child(name, seconds, corpus), only))))


if __name__ == "__main__":
    main()
