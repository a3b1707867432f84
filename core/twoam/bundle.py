"""A bundle is a folder of graphs, weights and a tokenizer, with a manifest that describes and hashes them all."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
import numpy as np

from twoam import hub, version_1
from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.graphs import Buffer, Graph, Program, numpy_dtype
from twoam.messages import Array, Command
from twoam.spec import Spec

FORMAT, VERSION = "twoam-bundle", 2
MANIFEST, TOKENIZER, EMBEDDINGS = "manifest.json", "tokenizer.json", "embeddings.bin"
GOLDEN, PARITY, CHECKPOINT = "golden.npz", "parity.json", "model.pt"
ENGINES = "engines"
"""The folder where `twoam-build` keeps what it builds. The manifest does not cover it."""
MAX_MANIFEST_BYTES = 1 << 20
LARGE_MODEL_PARAMETERS = 500_000_000
"""Above this a chunk takes a CPU seconds, so commands try fewer samples by default."""
_SEAL_DEPTH = 3

EngineName = Literal["tensorrt", "onnxruntime", "torch"]
Precision = Literal["fp32", "bf16", "int8", "fp8", "nvfp4", "int4"]
Device = Literal["cpu", "cuda"]
FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z", max_length=128)]
"""No separator and no leading dot, so a manifest cannot point outside its folder."""


class Golden(Settings, frozen=True):
    """The command of the sample in `GOLDEN`, whose actions came from the PyTorch model in fp32."""

    command: Command
    tolerance: float
    """How far an engine's normalised actions may be from them."""


class Manifest(Settings, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    engine: EngineName
    device: Device
    precision: Precision
    parameters: int
    family: str = "qwen_flow"
    model: dict[str, Any]
    """That family's config. The runtime reads neither."""
    spec: Spec
    program: Program
    embeddings: Buffer
    golden: Golden
    files: dict[FileName, str]
    """The SHA-256 of every other file."""


def graph_files(graph: Graph) -> tuple[str, str]:
    """The names of a graph's ONNX file and of its weights."""
    return f"{graph.name}.onnx", f"{graph.name}.weights"


def stream_hash(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return stream_hash(file)


def hash_files(paths: list[Path]) -> dict[str, str]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # hashlib releases the GIL, and a 4B bundle is gigabytes.
        return dict(zip((path.name for path in paths), pool.map(file_hash, paths), strict=True))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = json.loads(msgspec.json.encode(manifest))
    (folder / MANIFEST).write_text(json.dumps({**fields, "seal": dict(_seal(fields))}, indent=1), encoding="utf-8")


def parse_manifest(data: bytes, source: str = MANIFEST) -> tuple[Manifest, str]:
    """The manifest in today's format, and the bundle's hash: of the fields as stored, so no upgrade changes it."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise InputError(f"{source} is larger than {MAX_MANIFEST_BYTES} bytes, so it is no twoam manifest")
    try:
        fields = json.loads(data)
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise InputError(f"its format is not {FORMAT}")
        sealed, actual = fields.pop("seal", None), dict(_seal(fields))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}. Export the bundle again") from None
    if fields.get("version") not in (1, VERSION):
        raise InputError(f"{source} has format version {fields.get('version')}, not 1 to {VERSION}. Upgrade twoam")
    sealed = sealed if isinstance(sealed, dict) else {}
    if changed := sorted(name for name in actual.keys() | sealed.keys() if actual.get(name) != sealed.get(name)):
        raise InputError(f"{source} was changed after export, at {', '.join(changed[:3])}. Export the bundle again")
    try:
        identity = hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()
        fields = _from_version_1(fields) if fields["version"] == 1 else fields
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error!r}. Export the bundle again") from None
    return convert(fields, Manifest, source), identity


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    return old | {"version": VERSION, "spec": version_1.spec(old["spec"])}


def _seal(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """A checksum for each field, so that an edit is not only noticed but named. It is no signature."""
    if isinstance(value, dict) and len(path) < _SEAL_DEPTH and path != ("program", "buffers"):
        for key, item in value.items():
            yield from _seal(item, (*path, key))
    else:
        yield ".".join(path), hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    hash: str

    @staticmethod
    def open(name: str | Path, verify: bool = True) -> "Bundle":
        """`name` is a folder or a Hugging Face repository. `verify` hashes every file."""
        if Path(name).suffix.lower() in (".pt", ".safetensors") or Path(name, "model.safetensors").is_file():
            raise InputError(f"{name} is a checkpoint, not a bundle. Make one of it with: twoam-export --ckpt {name}")
        folder = hub.folder(name)
        if not (path := folder / MANIFEST).is_file():
            raise InputError(f"{folder} has no {MANIFEST}, so it is not a bundle. Make one with twoam-export")
        with path.open("rb") as file:
            bundle = Bundle(folder, *parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), str(path)))
        if verify:
            bundle.verify()
        return bundle

    def path(self, name: str) -> Path:
        """A file that the manifest vouches for."""
        if name not in self.manifest.files or not (self.folder / name).is_file():
            raise InputError(f"{self.folder / name} is missing from the bundle. Copy or export it again")
        return self.folder / name

    def verify(self) -> None:
        found = hash_files([self.path(name) for name in self.manifest.files])
        if damaged := [str(self.folder / name) for name, known in self.manifest.files.items() if found[name] != known]:
            raise InputError(f"{', '.join(damaged)}: damaged, as the hash differs. Copy or export the bundle again")

    def embeddings(self) -> Array:
        """The token table, mapped: a chunk touches only a few of its rows."""
        table = self.manifest.embeddings
        return np.asarray(np.memmap(self.path(EMBEDDINGS), numpy_dtype(table.dtype), "r", shape=table.shape))
