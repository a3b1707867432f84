"""A loaded bundle whose files or process change under it gives its own actions, or an error."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from twoam import Observation, TwoamError
from twoam_runtime import Policy

STORED = Path(__file__).parents[1] / "stored"
SEEN = Observation(*np.zeros((2, 8, 8, 3), np.uint8), [0.4, 0, 0.2, 1, 0, 0, 0, 0])


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED / "version-1.twoam", tmp_path / "model.twoam")


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def overwrite_keeping_its_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("rewrite", [overwrite, overwrite_keeping_its_times, lambda path: path.write_bytes(b"")])
def test_a_file_that_is_rewritten_in_place_fails_every_later_call(bundle, rewrite):
    with Policy.load(bundle, threads=1) as policy:
        rewrite(bundle / "embeddings.bin")
        for _ in range(2):
            with pytest.raises(TwoamError, match=r"embeddings\.bin was rewritten while in use"):
                policy.predict(SEEN, "lift")


def test_a_write_during_a_call_fails_that_call(bundle, monkeypatch):
    with Policy.load(bundle, threads=1) as policy:
        engine = policy._backend._engine
        run = engine.run
        monkeypatch.setattr(engine, "run", lambda work: overwrite(bundle / "embeddings.bin") or run(work))
        with pytest.raises(TwoamError, match="rewritten"):
            policy.predict(SEEN, "lift")


def test_a_bundle_that_is_linked_moved_or_deleted_stays_as_it_was(bundle, tmp_path):
    with Policy.load(bundle, threads=1) as policy:
        first = policy.predict(SEEN, "lift")
        for change in (
            lambda: (tmp_path / "link").hardlink_to(bundle / "embeddings.bin"),
            lambda: bundle.rename(tmp_path / "old"),
            lambda: shutil.rmtree(tmp_path / "old"),
        ):
            change()
            np.testing.assert_array_equal(policy.predict(SEEN, "lift", first.noise).actions, first.actions)


def test_a_forked_worker_is_told_to_load_its_own_and_the_parent_goes_on(bundle):
    def work():
        with pytest.raises(TwoamError, match=r"Policy\.load in each worker"), policy:
            policy.predict(SEEN, "lift")

    with Policy.load(bundle, threads=2) as policy:
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0 and np.isfinite(policy.predict(SEEN, "lift").actions).all()


def test_a_checkpoint_in_place_of_a_bundle_points_to_the_export():
    with pytest.raises(TwoamError, match=r"twoam-export --ckpt .*version-1\.pt"):
        Policy.load(STORED / "version-1.pt")
