"""The forms in which vLLM, llama.cpp, Ollama, LM Studio, OpenAI, Gemini and Mistral answer and refuse."""

import email.utils
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from support.table import Table
from support.vlm import Oracle, Raw, completion
from twoam import Command, TwoamError
from twoam_agent import client
from twoam_agent.cli import main

GO = {"subtask": "go"}
ANSWER, DRAFT = json.dumps(GO), json.dumps({"subtask": "a draft"})


def error(status, message, **more):
    return Raw(status, json.dumps({"error": {"message": message, **more}}))


def gemini_error(status, message, **more):
    return Raw(status, json.dumps([{"error": {"code": status, "message": message, **more}}]))


def thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def command(agent):
    return agent.decide(Table().view()).command


@pytest.mark.parametrize(
    "reply",
    [
        completion("", message={"reasoning_content": ANSWER}),
        completion(None, message={"reasoning": ANSWER, "reasoning_content": None, "tool_calls": []}),
        completion("\n\n", message={"reasoning": f"The bowl is near.\n```json\n{ANSWER}\n```\n"}),
        completion(ANSWER, message={"reasoning_content": DRAFT, "refusal": None}),
        completion([thinking(DRAFT), {"type": "text", "text": ANSWER}]),
        completion([{"type": "text", "text": ANSWER[:5]}, thinking(""), {"type": "text", "text": ANSWER[5:]}]),
        completion(ANSWER + " \n" * 150, "length"),
        completion(ANSWER, None, usage=None, error=None),
    ],
)
def test_the_answer_is_found_in_one_request(server, open_agent, reply):
    server.replies(reply)
    assert (command(open_agent()), len(server.requests)) == (Command("go"), 1)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (completion("", message={"reasoning": f"Perhaps {DRAFT}, but let me look again."}), "empty"),
        (completion("", message={"reasoning": f"{DRAFT} No: {ANSWER}"}), "two different"),
        (completion("", "length", message={"reasoning_content": DRAFT}), "cut short.*--vlm-extra"),
        (completion([thinking(DRAFT)]), "empty"),
        (completion(DRAFT, "model_length"), "cut short"),
        (completion(DRAFT, "error"), "gave up"),
        (completion(DRAFT, "abort"), "gave up"),
        (completion(None, message={"refusal": "I can't help with that."}), "declined.*can't help"),
        (Raw(200, '{"choices": [{"index": 0, "finish_reason": "content_filter: OTHER"}]}'), "declined"),
        (Raw(200, '{"error": "Unexpected endpoint or method."}'), "Unexpected endpoint.*--vlm"),
        (gemini_error(400, "API key not valid. Please pass a valid API key."), "TWOAM_VLM_KEY"),
        (error(400, "At most 0 image(s) may be provided in one prompt."), "At most 0 image"),
        (error(400, "the request exceeds the available context size"), "more context"),
    ],
)
def test_a_draft_is_never_taken_for_the_answer_and_a_failure_is_named(server, open_agent, reply, reason):
    server.replies(reply)
    with pytest.raises(TwoamError, match=reason):
        command(open_agent())
    assert len(server.requests) <= 3


@pytest.mark.parametrize(
    "trouble",
    [
        error(400, "'response_format' of type 'json_schema' is not supported with this model."),
        error(400, "The provided JSON schema contains features not supported by xgrammar."),
        error(500, "Failed to parse grammar"),
        gemini_error(400, "Request contains an invalid argument."),
        Raw(422, '{"detail": [{"type": "extra_forbidden", "loc": ["body", "response_format"]}]}'),
        completion('{"plan":' + "  \n" * 300, "length"),
        completion("\n" * 300, ""),
    ],
)
def test_a_schema_that_is_refused_or_loops_is_left_out_from_then_on(server, open_agent, caplog, trouble):
    table = Table(times=1)
    oracle = Oracle(table.look)
    server.answer = lambda request: trouble if "response_format" in request.body else oracle(request)
    assert table.run(open_agent()).done and table.returns == 1
    assert sum("response_format" in request.body for request in server.requests) == 1
    assert caplog.text.count("without a JSON schema") == 1


@pytest.mark.parametrize("trouble", [error(400, "No such model"), error(500, "Out of memory")])
def test_a_failure_of_another_kind_keeps_the_schema(server, open_agent, trouble):
    agent = open_agent()
    server.replies(trouble)
    with pytest.raises(TwoamError):
        command(agent)
    server.replies(GO)
    command(agent)
    assert "response_format" in server.requests[-1].body


@pytest.fixture
def waits(monkeypatch):
    """The client's sleeps, which are all the time that passes for it."""
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), time=lambda: 1e9 + sum(slept), sleep=slept.append)
    monkeypatch.setattr(client, "time", clock)
    return slept


@pytest.mark.parametrize(
    ("busy", "wait_s"),
    [
        (Raw(429, headers=[("Retry-After", "20")]), 20),
        (Raw(429, headers=[("retry-after", "0.5")]), 0.5),
        (Raw(503, headers=[("Retry-After", email.utils.formatdate(1e9 + 7, usegmt=True))]), 7),
        (gemini_error(429, "Quota exceeded", details=[{"retryDelay": "43s"}]), 43),
        (Raw(429, headers=[("Retry-After", email.utils.formatdate(1e9 - 7, usegmt=True))]), 0),
        *((Raw(429, headers=[("Retry-After", nonsense)]), 0) for nonsense in ("soon", "-3", "nan", "9" * 400)),
    ],
)
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server, open_agent, waits, busy, wait_s):
    server.replies(busy, GO)
    assert (command(open_agent()), sum(waits), len(server.requests)) == (Command("go"), wait_s, 2)


def test_a_long_wait_fails_rounds_without_a_request_until_it_is_over(server, open_agent, waits):
    agent = open_agent()
    server.replies(Raw(429, headers=[("Retry-After", "3600")]), GO)
    for _ in range(2):
        with pytest.raises(TwoamError, match="another 60 min"):
            command(agent)
    assert (len(server.requests), waits) == (1, [])
    waits.append(3600)
    assert command(agent) == Command("go")


def thinks(tokens):
    cut = Raw(200, '{"choices": [{"finish_reason": "length", "message": {"role": "assistant"}}]}')
    return lambda request: GO if request.body["max_tokens"] >= tokens else cut


@pytest.mark.parametrize(("context_tokens", "most"), [(4096, 4096 - 1024 - 300), (100_000, 8192)])
def test_a_model_that_thinks_gets_the_room_that_the_prompt_leaves(server, open_agent, context_tokens, most):
    server.answer, agent = thinks(1500), open_agent(image_side=None, context_tokens=context_tokens)
    assert command(agent) == command(agent) == Command("go")
    limits = [request.body["max_tokens"] for request in server.requests]
    assert len(limits) == 3 and max(limits) <= most


def test_a_reply_limit_that_was_given_stays(server, open_agent):
    server.answer = thinks(1500)
    with pytest.raises(TwoamError, match=r"cut short at 500 tokens.*--reply-tokens"):
        command(open_agent(reply_tokens=500))


def test_extra_fields_reach_every_request_and_null_leaves_one_out(server, tmp_path):
    Image.new("RGB", (32, 24)).save(picture := tmp_path / "table.png")
    probe = [f"--vlm={server.url}", f"--probe={picture}", f"--out={tmp_path}/out.png", "--vlm-extra"]
    server.replies(GO)
    assert main([*probe, '{"chat_template_kwargs": {"enable_thinking": false}, "temperature": null}']) == 0
    [request] = server.requests
    assert request.body["chat_template_kwargs"] == {"enable_thinking": False} and "temperature" not in request.body


@pytest.mark.parametrize(
    ("extra", "remedy"),
    [("think=false", "JSON object"), ("[1]", "JSON object"), ('{"max_tokens": 9}', "--reply-tokens")],
)
def test_bad_extra_fields_are_refused(capsys, tmp_path, extra, remedy):
    assert main(["--vlm-extra", extra, f"--probe={tmp_path}/absent.png"]) != 0
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize(("picture_tokens", "image_side"), [(1024, None), (1024, 64), (576, 64), (2500, 64)])
def test_a_server_that_charges_the_same_for_any_picture_gets_prompts_that_fit(
    server, open_agent, picture_tokens, image_side
):
    table, totals = Table(times=5), []
    oracle = Oracle(table.look)

    def answer(request):
        pictures = sum(part.startswith("data:") for part in request.parts)
        tokens = picture_tokens * pictures + len(request.text) // 4
        totals.append(tokens + request.body["max_tokens"])
        return completion(json.dumps(oracle(request)), usage={"prompt_tokens": tokens})

    server.answer = answer
    assert table.run(open_agent(image_side=image_side)).done and table.returns == 5
    assert 2048 < max(totals) <= 4096


def test_the_task_is_in_the_one_part_that_ollama_never_drops(server, open_agent):
    server.replies(GO)
    command(open_agent())
    system = server.requests[0].body["messages"][0]
    assert system["role"] == "system" and Table().instruction in system["content"]


@pytest.mark.parametrize(
    ("refusal", "most"),
    [
        (error(400, "The decoder prompt (length 4400) is longer than the maximum model length of 4096."), 2),
        (error(400, "This model's maximum context length is 2048 tokens."), 2),
        (error(400, "request exceeds the available context size", type="exceed_context_size_error"), 3),
        (Raw(200, '{"error": "the model is loaded with context length of only 2048 tokens"}'), 2),
        (error(400, "At most 1 image(s) may be provided in one prompt."), 1),
        (error(500, "this model only supports one image while more than one image requested"), 1),
        (Raw(413, "<html>Request Entity Too Large</html>"), 2),
    ],
)
def test_a_prompt_that_is_refused_as_too_long_is_the_last_such(server, open_agent, refusal, most):
    table = Table(times=4)
    oracle = Oracle(table.look)
    server.answer = lambda request: refusal if len(request.pictures) > most else oracle(request)
    assert table.run(open_agent()).done and table.returns == 4
    assert sum(len(request.pictures) > most for request in server.requests) == 1
    assert "response_format" in server.requests[-1].body
