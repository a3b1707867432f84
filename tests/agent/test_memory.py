import itertools
import math
import re
import shutil
from pathlib import Path

import pytest

from support.table import PLATE, Table
from support.vlm import Oracle, completion
from twoam import TwoamError
from twoam_agent import memory
from twoam_agent.memory import Memory, Store

VERSION_1 = Path(__file__).with_name("memory-v1.json")


def most_tokens(request):
    """Qwen3-VL spends a token for every 32 × 32 pixels, five letters, or other character."""
    pictures = sum(2 + math.prod(math.ceil(side / 32) for side in picture.shape[:2]) for picture in request.pictures)
    return pictures + len(re.findall(r" ?[a-z]{1,5}|.", request.text, re.IGNORECASE | re.DOTALL))


def test_500_rounds_stay_in_budget_and_keep_their_counts(server, open_agent):
    table = Table(times=125)
    server.answer = Oracle(table.look, misreport=0.02, malformed=0.02)
    decision = table.run(open_agent(context_tokens=1024), rounds=600)
    assert (decision.done, table.returns, decision.memory[0]) == (True, 125, "125 of 125 repetitions confirmed")
    assert table.rounds >= 500
    assert max(most_tokens(request) + request.body["max_tokens"] for request in server.requests) <= 1024
    assert min(request.body["max_tokens"] for request in server.requests) >= 320
    assert "Repetitions complete: 124 of 125" in server.requests[-1].text


def test_without_a_plan_the_log_is_bounded_and_the_count_outlasts_it(server, open_agent):
    table, agent = Table(), open_agent()
    for _ in range(20):
        for subtask in ("pick", "pick", "place", "place"):
            server.replies({"subtask": subtask, "grasp": table.bowl, "place": table.bowl})
            table.run(agent, rounds=1)
    assert "has let go 19 time" in server.requests[-1].text
    assert "time 1:" not in server.requests[-1].text
    assert "plan" not in server.requests[-1].keys
    assert max(len(request.pictures) for request in server.requests) == 2 + memory.MAX_KEYFRAMES


def test_a_prompt_extends_the_one_before_so_that_prefix_caches_hit(server, open_agent):
    table = Table(times=12)
    server.answer = Oracle(table.look)
    table.run(open_agent())
    # The last four parts are the standing, `Now:`, the picture and the question.
    hits = [b.parts[: len(a.parts) - 4] == a.parts[:-4] for a, b in itertools.pairwise(server.requests)]
    assert hits.count(False) <= 4 < len(hits) / 15


def test_the_servers_own_count_tightens_the_budget(server, open_agent):
    server.replies(completion('{"subtask": "go"}', usage={"prompt_tokens": 4090}))
    agent = open_agent()
    agent.decide(Table().view())
    with pytest.raises(TwoamError, match="--context-tokens is 4096"):
        agent.decide(Table().view())
    assert len(server.requests) == 1


def test_an_agent_restarted_before_every_round_keeps_the_count(server, open_agent, tmp_path):
    table = Table(times=3, air_grasps=[2], drops=[3])
    server.answer = Oracle(table.look)
    while not table.run(open_agent(memory=str(tmp_path)), rounds=1).done:
        assert table.rounds < 30
    assert table.returns == 3
    fresh = open_agent(memory=str(tmp_path)).decide(Table(episode="next").view())
    assert fresh.memory[0] == "0 of 3 repetitions confirmed"


def test_a_version_1_file_resumes(server, open_agent, tmp_path):
    shutil.copy(VERSION_1, Store(tmp_path).path("e"))
    ledger = Store(tmp_path).load("e").ledger
    assert [stage.do for stage in ledger.plan.stages] == ["pick", "place"]
    assert ledger.places.sightings == {"object of 1": (PLATE,) * 2, "destination of 2": (PLATE,) * 3}
    table = Table(times=3)
    server.answer = Oracle(table.look)
    assert table.run(open_agent(memory=str(tmp_path))).done
    assert table.returns == 2  # The file has the first.


@pytest.mark.parametrize(
    ("text", "reason"),
    [("", "cannot be resumed"), ('{"version": 3, "new": 1}', "version 3"), ('{"version": 1}', "episode")],
)
def test_a_damaged_file_stops_the_episode_rather_than_restart_its_count(open_agent, tmp_path, text, reason):
    Store(tmp_path).path("e").write_text(text)
    with pytest.raises(TwoamError, match=reason):
        open_agent(memory=str(tmp_path)).decide(Table().view())


def test_only_the_agents_own_old_files_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "KEPT_EPISODES", 3)
    store, mine = Store(tmp_path), tmp_path / "memory-notes.json"
    mine.touch()
    for episode in ["a", "b", "c", "d", "../e"]:
        store.save(Memory(episode=episode, instruction="go"))
    assert len(list(tmp_path.iterdir())) == 4
    assert mine.exists()
    assert store.load("../e").episode == "../e"
