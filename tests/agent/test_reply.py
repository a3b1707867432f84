import contextlib
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.table import Table
from support.vlm import MALFORMED, Oracle, stage
from twoam import Command, TwoamError
from twoam.steering import AgentView
from twoam_agent.dialect import Coordinates
from twoam_agent.errors import BadReply
from twoam_agent.reply import Reply, parse, schema

KEYS = Reply.__struct_fields__
QWEN = Coordinates("qwen", (640, 480))
FIVE_KEYS = {"subtask": "pick up the {bowl}", "grasp": [412, 655], "place": None, "move": None, "done": False}
PLAIN = json.dumps(FIVE_KEYS)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        f"\ufeff```json\r\n{json.dumps(FIVE_KEYS, indent=2)}\r\n```",
        f"Sure! In {{braces}}, as asked: {PLAIN} Anything else?",
        f'<think>Maybe {{"done": true}}, or {{"grasp": [1,</think>\n{PLAIN}',
        f'so {{"done": true}} is wrong</think>{PLAIN}',
        f'<thought>Not {{"done": true}}.</thought>{PLAIN}',
        f'[THINK]Not {{"done": true}}.[/THINK]{PLAIN}',
        f"{PLAIN}\n```{PLAIN}```",
        '{"grasp": [412.0, 655], "why": "it is nearest", "subtask": " pick up\\nthe {bowl}", "done": false}',
    ],
)
def test_wrapped_replies_are_read(text):
    assert parse(text, KEYS, QWEN) == Reply(subtask="pick up the {bowl}", grasp=(412, 655), done=False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" \n", "empty"),
        ("null", "no JSON"),
        (PLAIN[:-1], "cut short"),
        (PLAIN + " No, rather {", "cut short"),
        (f"<think>{PLAIN}", "thinking"),
        (f"[THINK]{PLAIN}", "thinking"),
        (PLAIN + '{"done": true}', "two different"),
        ('{"grasp": [NaN, 5]}', "out of range"),
        ('{"grasp": [1e999, 5]}', "out of range"),
        ('{"place": [1001, 5]}', "out of range"),
        ('{"move": [5, -1]}', "out of range"),
        ('{"grasp": [0.41, 0.65]}', "fraction"),
        ('{"grasp": [1, 2, 3, 4]}', "schema"),
        ('{"grasp": [true, false]}', "schema"),
        ('{"done": "false"}', "schema"),
        ('{"repeat": 0}', "schema"),
        (json.dumps({"subtask": "x" * 201}), "schema"),
        ('{"subtask": "\\u001b[2J"}', "printed"),
        ('{"subtask": "\\ud800"}', "printed|schema"),
        pytest.param('{"a":' * 100_000, "malformed", id="deep"),
        pytest.param('{"grasp": [' + "9" * 5000 + ", 1]}", "malformed|schema", id="long number"),
    ],
)
def test_bad_replies_are_refused(text, reason):
    with pytest.raises(BadReply, match=reason):
        parse(text, KEYS, QWEN)


JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text(), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2), st.integers(0, 200))
def test_any_text_is_refused_or_gives_a_valid_command(prefix, fields, length):
    with contextlib.suppress(BadReply):
        reply = parse(prefix + json.dumps(fields)[:length], KEYS, QWEN)
        Command(reply.subtask or "go", reply.grasp, reply.place, reply.move)


def test_the_schema_is_plain_and_strict():
    full = schema(KEYS, QWEN)
    assert not any(word in json.dumps(full) for word in ("$ref", "prefixItems"))
    assert json.dumps(full).count('"object"') == 2  # The reply, and a stage.
    flags = dict.fromkeys(("ends_holding", "seen", "held", "replan"), False)
    jsonschema.validate(FIVE_KEYS | flags | {"plan": [stage("other", "wave")], "repeat": 2, "origin": None}, full)
    command = schema(list(FIVE_KEYS), QWEN)
    jsonschema.validate(FIVE_KEYS, command)
    for wrong in ({"grasp": [1]}, {"grasp": [1, 1001]}, {"pose": 1}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(FIVE_KEYS | wrong, command)


@pytest.mark.parametrize("dialect", ["qwen", "gemini", "pixels"])
def test_each_dialect_lands_on_an_off_diagonal_target(server, open_agent, dialect):
    image = np.zeros((120, 200, 3), np.uint8)
    image[20:28, 156:164] = (255, 0, 0)

    def point_at_red(request):
        picture = request.pictures[-1]
        assert picture.shape == (300, 500, 3)
        y, x = np.argwhere(picture[..., 0] > 128).mean(axis=0) + 0.5
        spelled = {"qwen": [x / 0.5, y / 0.3], "gemini": [y / 0.3, x / 0.5], "pixels": [x, y]}
        return {"grasp": spelled[dialect]}

    server.answer = point_at_red
    view = AgentView("e", 0, "touch the red square", image, Table().view().state)
    command = open_agent(dialect=dialect, image_side=500).decide(view).command
    assert command.grasp == pytest.approx((800, 200), abs=2)
    assert {"qwen": "[x, y]", "gemini": "[y, x]", "pixels": "500 x 300"}[dialect] in server.requests[0].text
    coordinates = Coordinates(dialect, (500, 300))
    assert coordinates.read("grasp", coordinates.write((800, 200))) == (800, 200)


@pytest.mark.parametrize(
    ("options", "point"),
    [
        ({"model": "models/gemini-robotics-er-1.5-preview"}, (20, 40)),
        ({"model": "Qwen/Qwen2.5-VL-7B-Instruct"}, (625, 416.7)),
        ({"model": "qwen2.5vl:7b"}, (625, 416.7)),
        ({"model": "qwen3-vl:4b"}, (40, 20)),
        ({"model": "gemini-2.5-flash", "dialect": "qwen"}, (40, 20)),
    ],
)
def test_a_model_is_read_in_its_own_dialect_unless_another_is_given(server, open_agent, options, point):
    server.replies({"grasp": [40, 20]})
    assert open_agent(**options).decide(Table().view()).command.grasp == point


@pytest.mark.parametrize("shape", [(256, 256), (480, 640), (720, 1280), (1920, 1080)])
def test_qwen_gets_1024_tokens_to_point_with_from_any_camera(server, open_agent, shape):
    server.replies({"subtask": "go"})
    open_agent(image_side=None).decide(AgentView("e", 0, "go", np.zeros((*shape, 3), np.uint8), Table().view().state))
    rows, columns = np.round(np.array(server.requests[0].pictures[-1].shape[:2]) / 32)  # As Qwen3-VL resizes.
    assert 1024 <= rows * columns < 1100


@pytest.mark.parametrize("bad", [*MALFORMED, '{"subtask": null, "done": false}', '{"grasp": [5, 2000], "seen": true}'])
def test_memory_changes_only_on_a_valid_reply(server, open_agent, tmp_path, bad):
    table, agent = Table(times=2), open_agent(memory=str(tmp_path))
    server.answer = oracle = Oracle(table.look)
    table.run(agent, rounds=2)  # The bowl is now up, so a yes would move the ledger on.
    [file] = tmp_path.glob("*.json")
    stored, asked = file.read_bytes(), len(server.requests)

    server.replies(bad)
    with pytest.raises(TwoamError, match="no valid reply from the VLM in 3 attempts"):
        agent.decide(table.view())
    assert (file.read_bytes(), len(server.requests)) == (stored, asked + 3)
    assert "was refused" in server.requests[-1].text

    server.answer = oracle
    assert table.run(agent).done
    assert table.returns == 2


def test_a_refused_reply_is_retried_within_the_round(server, open_agent):
    server.replies('{"grasp": [4120, 655]}', FIVE_KEYS)
    assert open_agent().decide(Table().view()).command == Command("pick up the {bowl}", grasp=(412, 655))
    assert "out of range" in server.requests[1].text
