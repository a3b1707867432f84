import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from twoam_export import calibrate, lower, trace
from twoam_export.emulate import emulator
from twoam_export.formats import FORMATS
from twoam_export.parity import relative_error
from twoam_model.layers import RMSNorm
from twoam_model.stages import to_array
from twoam_runtime.engines import vnni
from twoam_runtime.engines.ort import open_session


def quantised(model, precision, device, calibration, example, path):
    """The model as the exporter would write it, as a function, and the layers that it kept wide."""
    with calibrate.observe(model) as seen:
        model(calibration)
    smoothing, wide = calibrate.choose_smoothing(model, seen, FORMATS[precision])
    dtype, opset = (torch.float32, trace.CPU_OPSET) if device == "cpu" else (torch.bfloat16, trace.PORTABLE_OPSET)
    graph = trace.trace(model, model, {"x": example.to(dtype)}, ["y"], dtype=dtype, opset=opset)
    lower.lower(graph, model, device, FORMATS[precision], smoothing)
    lower.save(graph, path, "weights")
    if device == "cpu":
        return lambda x: open_session(path, threads=1).run(None, {"x": x.numpy()})[0], wide
    return lambda x: emulator(path)({"x": to_array(x.to(dtype))})[0], wide


def per_tensor_int8(model, x):
    """The plain way, at its best: each tensor's scale comes from that very tensor, with one for each weight row."""

    def rounded(values, peak):
        return (values / peak * 127).round() * peak / 127

    def product(linear, arguments, _):
        weight = rounded(linear.weight, linear.weight.abs().amax(dim=1, keepdim=True))
        return nn.functional.linear(rounded(arguments[0], arguments[0].abs().max()), weight, linear.bias)

    hooks = [module.register_forward_hook(product) for module in model.modules() if isinstance(module, nn.Linear)]
    result = model(x).numpy()
    for hook in hooks:
        hook.remove()
    return result


class Outliers(nn.Module):
    """A gated block with what trained ones have: a few huge channels, which the next weights scale back down."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(128, 128), RMSNorm(128, 1e-6)
        self.gate_up, self.down = nn.Linear(128, 512, bias=False), nn.Linear(256, 128)
        self.requires_grad_(False)
        self.norm.weight[[3, 70]] = 60
        self.gate_up.weight[:, [3, 70]] /= 60
        self.gate_up.weight[256 + 9] *= 200
        self.down.weight[:, 9] /= 200

    def forward(self, x):
        gate, up = self.gate_up(self.norm(self.first(x))).split([256, 256], dim=-1)
        return self.down(nn.functional.silu(gate) * up)


def tokens(seed):
    """One token is huge, as an attention sink is."""
    x = torch.randn(1, 96, 128, generator=torch.Generator().manual_seed(seed))
    x[0, 0] *= 300
    return x


@pytest.mark.parametrize(
    ("precision", "device", "limit"),
    [
        ("int8", "cpu", 0.03),
        ("int8", "cuda", 0.04),
        ("fp8", "cuda", 0.11),
        ("int4", "cuda", 0.3),
        ("nvfp4", "cuda", 0.35),
    ],
)
def test_outliers_do_not_ruin_any_format(tmp_path, precision, device, limit):
    model, x = Outliers(), tokens(1)
    run, wide = quantised(model, precision, device, tokens(0), x, tmp_path / "graph.onnx")
    assert wide == []
    assert 0.003 < relative_error(model(x).numpy(), run(x)) < limit
    assert relative_error(model(x).numpy(), per_tensor_int8(model, x)) > 0.6


@pytest.mark.parametrize(("inputs", "outputs"), [(100, 130), (96, 96), (104, 128)])
def test_a_matrix_of_any_size_is_quantised_alike_for_either_product(tmp_path, monkeypatch, inputs, outputs):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(inputs, outputs)).requires_grad_(False), torch.randn(1, 50, inputs)
    results = []
    for own in (True, False):
        monkeypatch.setattr(vnni, "suits_this_cpu", lambda own=own: own)
        results.append(quantised(model, "int8", "cpu", x, x, path := tmp_path / "graph.onnx")[0](x))
        assert (vnni.PRODUCT in {node.op_type for node in ir.load(path).graph}) == own
    assert 0.003 < relative_error(model(x).numpy(), results[0]) < 0.02
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_layer_that_no_smoothing_saves_stays_wide():
    """Its output is the small difference of two large inputs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128, bias=False)).requires_grad_(False)
    model[0].weight[:, 64:] = -model[0].weight[:, :64]
    with calibrate.observe(model) as seen:
        model(torch.randn(200, 64).repeat(1, 2) + 0.02 * torch.randn(200, 128))
    assert calibrate.choose_smoothing(model, seen, FORMATS["int8"]) == ({}, ["0"])


@pytest.mark.slow
def test_on_pretrained_weights_it_beats_per_tensor_int8(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModel, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    language = AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)

    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.language = language

        def forward(self, x):
            return self.language(inputs_embeds=x, use_cache=False).last_hidden_state

    def embedded(*texts):
        return language.embed_tokens(torch.tensor([tokenizer(text).input_ids[:128] for text in texts]))

    commands = "".join(f"pick up the bowl and place it on plate {n}\ngrasp: ({97 * n}, {61 * n})\n" for n in range(9))
    model, calibration = Hidden(), embedded(*(topics[key] for key in ("assignment", "class", "import", "try")))
    run, wide = quantised(model, "int8", "cpu", calibration, embedded(commands), tmp_path / "graph.onnx")
    linears = sum(isinstance(module, nn.Linear) for module in model.modules())
    for label, x in {"robot commands": embedded(commands), "prose": embedded(topics["with"])}.items():
        exact = model(x).numpy()
        ours, plain = relative_error(exact, run(x)), relative_error(exact, per_tensor_int8(model, x))
        print(f"\n{label}: twoam {ours:.1%}, per-tensor {plain:.1%}; {len(wide)} of {linears} layers wide: {wide}")
        assert np.isfinite(ours) and ours < plain / 4
