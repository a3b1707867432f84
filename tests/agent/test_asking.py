"""An Agent's question, from a real twoam-run to its operator's browser and back."""

import pytest

from support.browser import console_page
from support.runs import Run, audit, ideal_run, only_recording
from twoam_runtime.recording import Recording

PLAN = 'version = 1\nstages = [{ do = "other", say = "wave", patience_ticks = 10 }]'


@pytest.mark.slow
def test_the_operator_reads_why_the_arm_is_held_and_resumes(server, tiny_bundle, tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    server.replies({"seen": False})
    arguments = [f"--bundle={tiny_bundle}", "--armed", "--plan=plan.toml", f"--vlm={server.url}", "--seconds=120"]
    with Run(ideal_run(*arguments, "--set=agent.options.image_side=64"), tmp_path) as run:
        with console_page(run.expect(r"console: (http\S+)")[1]) as page:
            run.expect('hold: the Agent needs help: "wave": not seen done')
            page.wait_for_selector("#reason:has-text('the Agent needs help')")
            server.replies({"seen": True})
            page.click("#resume")
            page.wait_for_selector("body[data-mode=done]")
        run.process.terminate()
        run.finish()
    recording = only_recording(tmp_path)
    decisions = [entry.record.inputs.decision for entry in Recording(recording).entries("none")]
    assert any(decision and decision.question for decision in decisions)
    assert audit(recording) == []
