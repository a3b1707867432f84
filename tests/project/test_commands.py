"""What the commands have in common, and the options that users' scripts rely on."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from twoam.config import apply_change, parse_change
from twoam.errors import InputError

OPTIONS_OF_0_1 = {
    "twoam-agent": """--bind --keys --instruction --no-hints --memory --probe --out --vlm --model --dialect
        --image-side --context-tokens --reply-tokens --vlm-timeout --ttl --move-ttl --lift
        --no-confirm --say --grasp --place --move --plugin --options""",
    "twoam-bench": "--bundle --json --check --calls --frames --long --no-peers --loop --engine --threads",
    "twoam-build": "--gpu",
    "twoam-demos": "--out --episodes --seed --jobs",
    "twoam-doctor": "--config --bundle --snapshots",
    "twoam-eval": """--bundle --policy --keys --agent --tasks --episodes --seed --layouts --no-hints
        --blank-images --hint-bias --real-time --delay-ms --agent-delay-ms --actions
        --image-size --stock-look --json --out --videos --jobs --shard --vlm --model
        --dialect --image-side --context-tokens --reply-tokens --vlm-timeout --ttl
        --move-ttl --lift --no-confirm""",
    "twoam-export": """--ckpt --out --engine --device --precision --gpu --calibrate --samples --backbone
        --conventions""",
    "twoam-keys": "",
    "twoam-replay": "--video --html --repair --bundle --policy --engine --keys --tolerance-mm",
    "twoam-run": """--config --set --robot --bundle --policy --engine --keys --agent --instruction --vlm --model
        --dialect --no-hints --say --grasp --place --move --lockstep --real-time --seconds
        --shadow --armed --video --record --no-record --no-console""",
    "twoam-serve": "--bundle --bind --protocol --engine --threads --keys",
    "twoam-train": "--set --out --review --samples --count",
}


def script(name):
    return entry_points(group="console_scripts")[name].load()


@pytest.mark.parametrize("name", OPTIONS_OF_0_1)
def test_every_released_option_still_exists(name, capsys):
    assert set(OPTIONS_OF_0_1[name].split()) <= {flag for option in script(name).params for flag in option.opts}
    assert script(name)(["-h"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: {name} ")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("twoam-run --say --shadow", "--say needs a value"),
        ("twoam-run --instruction --set=robot.task=3", "--instruction needs a value"),
        ("twoam-run --shadwo", "--shadow"),
        ("twoam-run --bundle=a --policy=b", "--policy is not allowed with --bundle"),
        ("twoam-run --real-time --lockstep", "--real-time is not allowed with --lockstep"),
        ("twoam-replay --bundle=a --policy=b", "not allowed with"),
        ("twoam-doctor --config=twoam.toml --bundle=a", "not allowed with"),
        ("twoam-eval", "one of --bundle, --policy is required"),
        ("twoam-eval --bundle=a --policy=b", "not allowed with"),
        ("twoam-train starter", "one of --out, --eyes, --review, --samples, --lerobot is required"),
        ("twoam-train starter --out=a --samples=b", "not allowed with"),
        ("twoam-serve --bundle=a --protocol=OpenPI --threads=0", "--threads"),
        ("twoam-build a --gpu=voodoo", "such as sm89"),
        ("twoam-bench --frames=640", "--frames"),
        ("twoam-agent --grasp=5", "not a point"),
    ],
)
def test_a_usage_error_ends_in_status_2_and_its_cause(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, *arguments = line.split()
    assert script(name)(arguments) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and message in last


def test_set_reads_toml_or_text_and_reaches_into_lists():
    tables = {"sets": [{"path": "a"}], "cameras": None}
    for text in ["sets.0.path=b c", " cameras.top.size = [1, 2]", "on=true"]:
        apply_change(tables, *parse_change(text))
    assert tables == {"sets": [{"path": "b c"}], "cameras": {"top": {"size": [1, 2]}}, "on": True}
    for key in ["sets.1.path", "sets.first.path", "on.off", "sets.0.path.0.x"]:
        with pytest.raises(InputError, match="is not a table"):
            apply_change(tables, key, 1)


@pytest.mark.parametrize("module", ["twoam_agent.eyes", "twoam_runtime.engines"])
def test_whatever_loads_onnx_runtime_has_turned_its_telemetry_off(module, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = f"import os, {module}; print(os.environ.get('ORT_DISABLE_TELEMETRY'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
