"""The driver against the CUDA libraries, on package metadata like PyPI's and a driver that has only a version."""

import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as bindings

from twoam.bundle import Bundle
from twoam.errors import TwoamError
from twoam_runtime import Policy
from twoam_runtime.cli import build
from twoam_runtime.doctor.machine import Machine
from twoam_runtime.engines import driver, gpu, trt_build
from twoam_runtime.run.config import Config, PolicyConfig

CUDA_13 = {
    "cuda-bindings 13.5.1": "cuda-pathfinder>=1.4",
    "tensorrt_cu13_libs 11.4.0": "",
    "onnxruntime-gpu 1.32.0": 'nvidia-cudnn-cu13~=9.0; extra == "cudnn"',
    "torch 2.13.0": 'nvidia-cudnn-cu13==9.20.0; platform_system == "Linux"',
}
CUDA_12 = {
    "cuda-bindings 12.9.4": "",
    "tensorrt_cu12_libs 11.4.0": "",
    "onnxruntime-gpu 1.26.0": 'nvidia-cudnn-cu12~=9.0; extra == "cudnn"',
    "torch 2.11.0+cu126": "",
}
ENGINES = ["tensorrt", "onnxruntime", "torch"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(version, packages):
        for package, requirement in packages.items():
            name, release = package.split()
            (folder := tmp_path / f"{name.replace('-', '_')}-{release}.dist-info").mkdir()
            requires = f"Requires-Dist: {requirement}\n" * bool(requirement)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n{requires}")
        monkeypatch.setattr(driver, "distributions", lambda: distributions(path=[str(tmp_path)]))
        monkeypatch.setattr(driver, "tensorrt_name", lambda: "tensorrt")
        monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (bindings.CUresult.CUDA_SUCCESS, version))
        monkeypatch.setattr(gpu, "find_gpu", lambda: gpu.Gpu("RTX 4090", 89))

    return install


@pytest.mark.parametrize("engine", ENGINES)
def test_cuda_13_on_an_older_driver_names_both_remedies(machine, engine):
    machine(12080, CUDA_13)
    with pytest.raises(TwoamError, match=rf"runs CUDA 12\.8, and CUDA 13 .*{engine}.*580.*gpu-cu12"):
        driver.check_driver(engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_cuda_12_is_no_remedy_for_a_driver_from_before_it(machine, engine):
    machine(11040, CUDA_12)
    with pytest.raises(TwoamError, match=r"CUDA 11\.4.*525 or later$"):
        driver.check_driver(engine)


@pytest.mark.parametrize(
    ("version", "packages"),
    [
        (13000, CUDA_13),
        (13010, CUDA_12),
        (12020, CUDA_12),
        (12060, {"cuda-bindings 12.9.4": "", "tensorrt 10.3.0": ""}),  # JetPack 6.2
        (12080, CUDA_12 | {"tensorrt_rtx_cu13_libs 1.7.1": "", "torch-tensorrt 2.9.0+cu130": ""}),  # Not in use.
    ],
)
def test_a_driver_that_suits_passes(machine, version, packages):
    machine(version, packages)
    for engine in ENGINES:
        driver.check_driver(engine)
    assert Machine(Config(policy=PolicyConfig(engine="tensorrt"))).driver().status == "ok"


def test_the_doctor_a_build_and_a_load_all_check(machine, tiny_bundle, capsys):
    machine(12080, CUDA_13)
    assert Machine(Config(policy=PolicyConfig(engine="tensorrt"))).driver().status == "FAIL"
    assert Machine(Config(policy=PolicyConfig(bundle=str(tiny_bundle)))).driver().status == "warn"
    assert build.main([str(tiny_bundle)]) == 1 and "gpu-cu12" in capsys.readouterr().err
    with pytest.raises(TwoamError, match="gpu-cu12"):
        Policy.load(tiny_bundle, engine="tensorrt")
    Policy.load(tiny_bundle).close()  # On the CPU.


def test_without_the_bindings_there_is_nothing_to_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert Machine(Config()).driver().status == "skip"


def test_a_builder_that_does_not_start_is_no_type_error(tiny_bundle, monkeypatch):
    def builder(_):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(
        gpu, "tensorrt", lambda: SimpleNamespace(__name__="tensorrt", __version__="11", Builder=builder)
    )
    monkeypatch.setattr(gpu, "can_build", lambda _: True)
    monkeypatch.setattr(trt_build, "logger", lambda: None)
    with pytest.raises(TwoamError, match="could not start CUDA"):
        trt_build.build(Bundle.open(tiny_bundle), 120)
