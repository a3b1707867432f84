import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from twoam import TwoamError, bundle, hub
from twoam.bundle import Bundle
from twoam.files import atomic
from twoam_runtime import Policy

STORED = Path(__file__).parents[1] / "stored" / "version-1.twoam"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "model.twoam"))


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path


def test_a_version_1_bundle_still_loads_and_passes_its_golden_sample():
    with Policy.load(STORED) as policy:
        assert policy.contract.horizon == 4


def test_a_change_to_any_manifest_field_is_refused_and_named():
    text = (STORED / bundle.MANIFEST).read_text()
    paths = [path for path in leaves(json.loads(text)) if path[0] != "seal"]
    assert len(paths) > 100
    for path in paths:
        fields = holder = json.loads(text)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = "changed"
        named = ".".join(key for key in path[:2] if isinstance(key, str))
        with pytest.raises(TwoamError, match=named):
            bundle.parse_manifest(json.dumps(fields).encode())


def test_a_manifest_saved_on_windows_is_the_same(copy):
    path = copy / bundle.MANIFEST
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Bundle.open(copy).hash == Bundle.open(STORED).hash


def test_every_damaged_or_missing_file_is_named(copy):
    for name in Bundle.open(copy).manifest.files:
        original = (copy / name).read_bytes()
        (copy / name).write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        with pytest.raises(TwoamError, match=f"{name}: damaged"):
            Policy.load(copy)
        (copy / name).unlink()
        with pytest.raises(TwoamError, match=f"{name} is missing"):
            Policy.load(copy)
        (copy / name).write_bytes(original)


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd", "a/b", "..", "a\\b"])
def test_a_manifest_cannot_point_outside_its_folder(copy, name):
    manifest = Bundle.open(copy).manifest
    bundle.write_manifest(copy, msgspec.structs.replace(manifest, files={**manifest.files, name: "0"}))
    with pytest.raises(TwoamError, match="files"):
        Bundle.open(copy, verify=False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" " * (bundle.MAX_MANIFEST_BYTES + 1), "larger than"),
        (b"[" * 200_000, "damaged"),
        (b'{"format": "twoam-bundle", "version": 9}', "version 9.*Upgrade"),
        (b'{"name": "a web app"}', "format is not"),
    ],
    ids=["large", "deep", "newer", "foreign"],
)
def test_other_manifests_are_refused(data, message):
    with pytest.raises(TwoamError, match=message):
        bundle.parse_manifest(data)


def test_an_engine_that_misses_the_golden_sample_never_serves(copy):
    golden = dict(np.load(copy / bundle.GOLDEN))
    golden["normalised_actions"][1, 2] += 0.01
    np.savez(copy / bundle.GOLDEN, **golden)
    manifest = Bundle.open(copy, verify=False).manifest
    files = manifest.files | bundle.hash_files([copy / bundle.GOLDEN])
    bundle.write_manifest(copy, msgspec.structs.replace(manifest, files=files))
    with pytest.raises(TwoamError, match="fails the golden sample"):
        Policy.load(copy)


def test_a_bundle_comes_from_a_repository(monkeypatch, tmp_path):
    asked = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **kw: asked.append((name, kw["revision"])) or STORED
    )
    assert Bundle.open("lab/policy").folder == Bundle.open("hf://lab/policy@v2").folder == STORED
    assert asked == [("lab/policy", None), ("lab/policy", "v2")]


def test_a_mistyped_path_is_never_sent_to_the_hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert not any(map(hub.is_repository, ["runs/typo", "rnus/model.pt", "out/a.twoam", "model", "/a/b", "./a/b"]))


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(copy):
    with pytest.raises(KeyboardInterrupt), atomic(copy) as draft:
        draft.mkdir()
        (draft / "half").write_text("written")
        raise KeyboardInterrupt
    assert list(copy.parent.iterdir()) == [copy]
    assert Bundle.open(copy).hash == Bundle.open(STORED).hash
