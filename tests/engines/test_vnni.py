"""twoam's int8 operators, against numpy's integers and against the ONNX functions that other CPUs run."""

import ctypes
import mmap
import threading

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from twoam_export import cpu_functions
from twoam_runtime.engines import vnni
from twoam_runtime.engines.memory import Window
from twoam_runtime.engines.ort import open_session

needs_vnni = pytest.mark.skipif(not vnni.suits_this_cpu(), reason="this CPU does not run twoam's kernels")


def product_graph(path, weights, weight_scales, **replaced):
    """y = x @ weights.T, for int8 weights [outputs, inputs]."""
    outputs, inputs = weights.shape
    stored = {
        "panels": weights.reshape(outputs // 64, 64, inputs // 4, 4).transpose(0, 2, 1, 3),
        "scales": weight_scales,
        "offsets": -128 * weights.sum(axis=1, dtype=np.int32),
    } | replaced
    nodes = [
        helper.make_node(vnni.QUANTIZE, ["x"], ["codes", "token_scales"], domain=vnni.DOMAIN),
        helper.make_node(vnni.PRODUCT, ["codes", "token_scales", *stored], ["y"], domain=vnni.DOMAIN),
    ]
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    model = helper.make_model(
        helper.make_graph(nodes, "product", x, y, [numpy_helper.from_array(v, k) for k, v in stored.items()]),
        opset_imports=[helper.make_opsetid(*pair) for pair in (("", 23), ("com.microsoft", 1), (vnni.DOMAIN, 1))],
        functions=[ir.to_proto(function) for function in cpu_functions.define()],
        ir_version=10,
    )
    onnx.save(model, path)
    return path


def random_weights(random, outputs, inputs):
    return random.integers(-127, 128, (outputs, inputs), dtype=np.int8), random.random(outputs, dtype=np.float32)


def fenced(array):
    """A copy that ends where memory does, so that a read or write past it is a crash."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def by_kernels(path, x, outputs, threads=2):
    from twoam_runtime.engines.vnni.session import NativeSession

    x, y = fenced(x), fenced(np.zeros((*x.shape[:-1], outputs), np.float32))
    sides = ({name: Window(array.ctypes.data, array.shape, "float32")} for name, array in (("x", x), ("y", y)))
    NativeSession(path, threads, {}).bind(*sides)()
    return y


def by_functions(path, x, _outputs):
    return open_session(path, threads=1).run(None, {"x": x})[0]


def by_numpy(x, weights, weight_scales):
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True) / np.float32(127), np.float32(1e-14))
    sums = np.rint(x / scales).astype(np.int64) @ weights.T.astype(np.int64)
    return sums.astype(np.float32) * weight_scales * scales


@needs_vnni
@pytest.mark.parametrize("seed", range(25))
def test_kernels_functions_and_numpy_agree_to_the_bit(tmp_path, seed):
    random = np.random.default_rng(seed)
    tokens = [(1,), (5,), (6,), (1, 49), (2, 3, 43)][seed % 5]
    outputs, inputs = 64 * random.integers(1, 6), 16 * random.integers(1, 90)
    weights = random_weights(random, outputs, inputs)
    x = (random.standard_normal((*tokens, inputs)) * 10 ** random.uniform(-6, 6, (*tokens, 1))).astype(np.float32)
    path, expected = product_graph(tmp_path / "graph.onnx", *weights), by_numpy(x, *weights)
    np.testing.assert_array_equal(by_kernels(path, x, outputs, threads=1 + seed % 3), expected)
    np.testing.assert_array_equal(by_functions(path, x, outputs), expected)


@needs_vnni
def test_ties_zeros_and_the_largest_sums(tmp_path):
    weights = np.repeat(np.int8([127, -127]), 32 * 9728).reshape(64, 9728), np.ones(64, np.float32)
    x = np.zeros((4, 9728), np.float32)
    x[1], x[2], x[3, :5] = 127, -127, (127, 0.5, 1.5, 2.5, -3.5)
    y = by_kernels(product_graph(tmp_path / "graph.onnx", *weights), x, 64)
    assert y[:, 0].tolist() == [0, 127 * 127 * 9728, -127 * 127 * 9728, 127 * (127 + 0 + 2 + 2 - 4)]
    np.testing.assert_array_equal(y[:, 63], -y[:, 0])


@pytest.mark.parametrize("run", [pytest.param(by_kernels, marks=needs_vnni), by_functions])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 17, 63])
def test_rounding_to_integers_never_hides_a_value_that_is_not_finite(tmp_path, run, bad, column):
    random = np.random.default_rng(0)
    x = random.standard_normal((3, 64), dtype=np.float32)
    x[1, column] = bad
    y = run(product_graph(tmp_path / "graph.onnx", *random_weights(random, 64, 64)), x, 64)
    assert np.isfinite(y).sum(axis=1).tolist() == [64, 0, 64]


@needs_vnni
@pytest.mark.parametrize(
    ("shape", "replaced"),
    [
        ((3, 80), {}),
        ((3, 60), {}),
        ((1,) * 8 + (64,), {}),
        ((3, 64), {"scales": np.ones(128, np.float32)}),
        ((3, 64), {"offsets": np.ones(32, np.int32)}),
        ((3, 64), {"panels": np.ones((32, 64), np.int8), "scales": np.ones(32, "f"), "offsets": np.ones(32, "i")}),
    ],
)
def test_sizes_that_do_not_fit_are_an_error_and_no_crash(tmp_path, shape, replaced):
    path = product_graph(tmp_path / "graph.onnx", *random_weights(np.random.default_rng(0), 64, 64), **replaced)
    with pytest.raises(RuntimeError, match="sizes that do not fit together"):
        by_kernels(path, np.ones(shape, np.float32), 64)


@needs_vnni
def test_sessions_run_side_by_side(tmp_path):
    random = np.random.default_rng(0)
    weights, x = random_weights(random, 256, 512), random.standard_normal((4, 200, 512), dtype=np.float32)
    path, found = product_graph(tmp_path / "graph.onnx", *weights), {}
    threads = [threading.Thread(target=lambda n=n: found.update({n: by_kernels(path, x[n], 256)})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal([found[n] for n in range(4)], by_numpy(x, *weights))
