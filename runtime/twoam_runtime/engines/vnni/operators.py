"""Compiles the kernels into ONNX Runtime operators. No Python runs inside them, so they never wait for its lock."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from twoam_runtime.engines.memory import ONNX_TYPES
from twoam_runtime.engines.vnni import DOMAIN, capi
from twoam_runtime.engines.vnni.jit import BYTE, WORD, WORD_BYTES, Function, Word, compile_module
from twoam_runtime.engines.vnni.kernels import KERNELS, Kernel

_MAX_RANK = 8
_INVALID_ARGUMENT = 2
_STRUCT_VERSION = 16
"""The `OrtCustomOp` that ends with `KernelComputeV2`, the first that can report a failure."""


@functools.cache
def domain() -> tuple[Any, Any]:
    """An `OrtCustomOpDomain` with every kernel, and the machine code that it points into."""
    module = ir.Module()
    for kernel in KERNELS:
        _write_struct(module, kernel)
    compiled = compile_module(module)
    made = capi.create("CreateCustomOpDomain", DOMAIN.encode())
    for kernel in KERNELS:
        capi.call("CustomOpDomain_Add", made, compiled.get_global_value_address(kernel.name))
    return made, compiled


def _write_struct(module: ir.Module, kernel: Kernel) -> None:
    def method(arguments: int = 1) -> Function:
        return Function(module, module.get_unique_name("method"), arguments)

    def giving(result: int | str) -> Any:
        code = method()
        code.give(_text(code, result) if isinstance(result, str) else result)
        return code.function

    def type_at(dtypes: Sequence[str]) -> Any:
        code = method(2)
        code.give(code.array([ONNX_TYPES[dtype] for dtype in dtypes]).read_word(code.arguments[1]))
        return code.function

    zero = giving(0)
    members = {
        "CreateKernel": None,
        "GetName": giving(kernel.name),
        "GetExecutionProviderType": zero,  # The CPU.
        "GetInputType": type_at(kernel.inputs),
        "GetInputTypeCount": giving(len(kernel.inputs)),
        "GetOutputType": type_at(kernel.outputs),
        "GetOutputTypeCount": giving(len(kernel.outputs)),
        "KernelCompute": None,
        "KernelDestroy": zero,
        "GetInputCharacteristic": zero,  # Required.
        "GetOutputCharacteristic": zero,
        "GetInputMemoryType": zero,
        "GetVariadicInputMinArity": None,
        "GetVariadicInputHomogeneity": None,
        "GetVariadicOutputMinArity": None,
        "GetVariadicOutputHomogeneity": None,
        "CreateKernelV2": zero,  # A kernel has no state.
        "KernelComputeV2": _write_compute(method(2), kernel, _write_task(method(2), kernel)),
    }
    words = [
        WORD(_STRUCT_VERSION),
        *(WORD(0) if member is None else member.ptrtoint(WORD) for member in members.values()),
    ]
    _constant(module, kernel.name, ir.Constant.literal_array(words))


def _write_task(code: Function, kernel: Kernel) -> Any:
    """`task(shared, number)`, where `shared` holds what `_write_compute` found."""
    shared, number = code.arguments
    outputs = len(kernel.outputs)
    tokens, width, *rest = (shared.read_word(index) for index in range(2 + 2 * outputs + len(kernel.inputs)))
    kernel.task(code, number, tokens, width, rest[:outputs], *rest[outputs:])
    code.give()
    return code.function


def _write_compute(code: Function, kernel: Kernel, task: Any) -> Any:
    """`compute(state, context)`: checks the inputs' sizes, makes the outputs and runs the tasks. Returns a status."""
    _, context = code.arguments

    def call(name: str, *arguments: Word | int) -> None:
        status = code.call_at(capi.address(name), *arguments)
        with code.if_then(status.test("!=", 0)):
            code.give(status)

    def get(name: str, *arguments: Word | int) -> Word:
        call(name, *arguments, result := code.array([0]))
        return result.read_word()

    def require(*conditions: Any) -> None:
        with code.if_then(code.not_(functools.reduce(code.and_, conditions))):
            message = _text(code, f"the inputs of {kernel.name} have sizes that do not fit together")
            code.give(code.call_at(capi.address("CreateStatus"), _INVALID_ARGUMENT, message))

    inputs = [get("KernelContext_GetInput", context, index) for index in range(len(kernel.inputs))]
    sizes = [get("GetTensorSizeInBytes", tensor) for tensor in inputs]
    shape, dimensions = get("GetTensorTypeAndShape", inputs[0]), code.array([0] * _MAX_RANK)
    rank = get("GetDimensionsCount", shape)
    call("GetDimensions", shape, dimensions, rank.at_most(_MAX_RANK))
    code.call_at(capi.address("ReleaseTensorTypeAndShapeInfo"), shape)
    require(rank.test(">", 0), rank.test("<=", _MAX_RANK), sizes[0].test(">", 0))

    last = dimensions + (rank - 1) * WORD_BYTES
    width = last.read_word()
    tokens = sizes[0] // (width * np.dtype(kernel.inputs[0]).itemsize)
    plan = kernel.plan(tokens, width, sizes)
    require(*plan.conditions)
    outputs = []
    for index, output_width in enumerate(plan.widths):
        last.write(code.word(output_width).value)
        outputs.append(get("KernelContext_GetOutput", context, index, dimensions, rank))
    addresses = [get("GetTensorMutableData", tensor) for tensor in inputs + outputs]
    shared = code.array([tokens, width, *plan.widths, *addresses])
    call("KernelContext_ParallelFor", context, code.address(task), plan.tasks, 0, shared)
    code.give()
    return code.function


def _text(code: Function, text: str) -> Word:
    data = bytearray(f"{text}\0".encode())
    return code.address(
        _constant(code.module, code.module.get_unique_name("text"), ir.ArrayType(BYTE, len(data))(data))
    )


def _constant(module: ir.Module, name: str, value: Any) -> Any:
    constant = ir.GlobalVariable(module, value.type, name)
    constant.initializer, constant.global_constant = value, True
    return constant
