"""Files are searched as any MCAP reader unpacks them, so every topic and the metadata count."""

import json
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from mcap import records
from mcap.stream_reader import StreamReader
from mcap.writer import Writer

from support.rig import Rig, Says
from twoam import Command
from twoam.errors import TwoamError
from twoam_runtime.cli.replay import main
from twoam_runtime.recording import Header, Recording
from twoam_runtime.recording.format import Entry, Step
from twoam_runtime.recording.redaction import HIDDEN, Redactor
from twoam_runtime.recording.replay import replay
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.run import config

SECRETS = ("hunter2", "tok-9f8e7d", "p@ss/w rd", "483921", "in-a-query", "agent-pw", "sk-nested")
CONFIG = {
    "robot": {"name": "acme", "pin": 483921, "login": ["me", "p@ss/w rd"]},
    "cameras": {
        "agent_view": {"kind": "rtsp", "urls": ["rtsp://a:hunter2@cam/live"]},
        "wrist_view": {"kind": "video", "path": "https://host/x.mp4?sig=in-a-query", "crop": [0, 0, 8, 8]},
    },
    "policy": {"address": "tcp://10.0.0.2:5555", "threads": 2},
    "agent": {
        "name": "tcp://me:agent-pw@10.0.0.3:5556",
        "options": {"headers": [{"token": "Bearer tok-9f8e7d"}], "deep": {"er": {"sk-nested": 1}}},
    },
    "limits": {"speed_m_s": 0.1},
}


def header_for(settings, agent):
    whole = msgspec.to_builtins(config.changed(config.Config(), settings))
    return Header(rules=Rig().rules, started_ns=0, agent=agent, policy="a policy, at tcp://10.0.0.2:5555", config=whole)


def unpacked(path):
    with Path(path).open("rb") as file:
        return list(StreamReader(file).records)


def leaked(text):
    return [secret for secret in SECRETS if secret in text]


def test_no_value_that_twoam_does_not_know_is_recorded_or_quoted(tmp_path):
    rig, path = Rig(agent=Says(Command("go"), memory=("logged in with tok-9f8e7d",))), tmp_path / "run.mcap"
    with closing(RecordingWriter(path, header_for(CONFIG, CONFIG["agent"]["name"]))) as writer:
        rig.watchers.append(lambda tick: writer.write(Entry(Step(tick.record, state=tick.before))))
        rig.run(10)
        rig.agent.error = TwoamError("401 for `tok-9f8e7d` from https://unknown:sk-nested@elsewhere/v1.")
        rig.run(10)
        rig.outages["agent"] = "the Agent failed: the password hunter2 is wrong"
        rig.run(3)
        rig.arm.fault = "PIN 483921 or p@ss/w rd was refused"
        rig.run(3)
    assert leaked(repr(rig.records)) and not leaked(repr(unpacked(path)))

    recording = Recording(path)
    kept = recording.header.config
    assert kept["robot"] == {"name": "acme", "pin": HIDDEN, "login": HIDDEN} and kept["limits"] == {"speed_m_s": 0.1}
    assert kept["cameras"]["wrist_view"] == {"kind": "video", "path": HIDDEN, "crop": [0, 0, 8, 8]}
    assert kept["policy"]["address"] == "tcp://10.0.0.2:5555" and recording.header.policy.endswith("10.0.0.2:5555")
    last = list(recording.entries())[-1].record
    assert last.outputs.reason == "the robot stopped: PIN (hidden) or (hidden) was refused"
    result = replay(recording.entries(), recording.header.rules)
    assert (result.targets.max_abs, result.other_decisions) == (0, 0)
    assert Redactor(recording.header).header == recording.header


@pytest.mark.parametrize(("agent", "kept"), [("vlm", {"model": "qwen", "ttl_s": 9}), ("relay", {}), ("mine", {})])
def test_an_agents_options_are_known_only_when_it_is_twoams_own(agent, kept):
    options = {"url": "https://host/hunter2/v1", "model": "qwen", "ttl_s": 9, "extra": {"user": 1}}
    header = Redactor(header_for({"agent.options": options}, agent)).header
    assert header.config["agent"]["options"] == dict.fromkeys(options, HIDDEN) | kept


def test_names_that_are_recorded_anyway_stay_readable():
    policy = {"address": "openpi://host:8000", "openpi": {"embodiment": "droid"}, "keys": "/home/me/libero/wrist_view"}
    redactor = Redactor(header_for({"robot.name": "libero", "policy": policy}, "vlm"))
    assert redactor.header.config["policy"]["openpi"] == {"embodiment": "droid"}
    assert redactor.text("libero: the wrist_view camera is stale") == "libero: the wrist_view camera is stale"


def test_what_a_version_1_recording_kept_stays_out_of_its_repair_and_its_report(tmp_path, capsys):
    with (old := tmp_path / "old.mcap").open("wb") as file:
        writer, channels = Writer(file), {}
        writer.start()
        for record in unpacked(Path(__file__).with_name("version_1.mcap")):
            if isinstance(record, records.Metadata):
                header = json.loads(record.metadata["header"]) | {"config": CONFIG, "agent": CONFIG["agent"]["name"]}
                writer.add_metadata(record.name, record.metadata | {"header": json.dumps(header)})
            elif isinstance(record, records.Channel) and record.id not in channels:
                channels[record.id] = writer.register_channel(record.topic, record.message_encoding, 0)
            elif isinstance(record, records.Message):
                data = record.data.replace(b"the robot stopped", b"hunter2 is wrong.")
                writer.add_message(channels[record.channel_id], record.log_time, data, record.log_time)
        writer.finish()
    assert main([str(old), f"--repair={tmp_path}/new.mcap", f"--html={tmp_path}/report.html"]) == 0
    for text in (
        repr(unpacked(tmp_path / "new.mcap")),
        (tmp_path / "report.html").read_text(),
        capsys.readouterr().out,
    ):
        assert "(hidden) is wrong." in text and not leaked(text)
