"""Just enough on top of llvmlite to write a kernel as Python loops and sums. Addresses are 64-bit integers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

from twoam_runtime.engines.vnni import LANES

WORD, WORD_BYTES = ir.IntType(64), 8
INT, FLOAT, BYTE = ir.IntType(32), ir.FloatType(), ir.IntType(8)
INTS, FLOATS, BYTES = (ir.VectorType(element, LANES) for element in (INT, FLOAT, BYTE))


@dataclass(frozen=True)
class Word:
    """An unsigned number that is known only when the function runs. Arithmetic on it writes instructions."""

    code: "Function"
    value: Any

    def __add__(self, other: "Word | int") -> "Word":
        return self._apply("add", other)

    def __sub__(self, other: "Word | int") -> "Word":
        return self._apply("sub", other)

    def __mul__(self, other: "Word | int") -> "Word":
        return self._apply("mul", other)

    def __floordiv__(self, other: "Word | int") -> "Word":
        return self._apply("udiv", other)

    def __mod__(self, other: "Word | int") -> "Word":
        return self._apply("urem", other)

    def test(self, relation: str, other: "Word | int") -> Any:
        return self.code.icmp_unsigned(relation, self.value, self.code.word(other).value)

    def at_most(self, other: "Word | int") -> "Word":
        return Word(self.code, self.code.select(self.test("<", other), self.value, self.code.word(other).value))

    def in_blocks_of(self, size: "Word | int") -> "Word":
        """How many blocks it takes, the last of which may be part full."""
        return (self + size - 1) // size

    def read(self, kind: Any) -> Any:
        """The `kind` at this address."""
        return self.code.load(self.pointer(kind), typ=kind, align=1)

    def read_word(self, index: "Word | int" = 0) -> "Word":
        return Word(self.code, (self + index * WORD_BYTES).read(WORD))

    def write(self, value: Any) -> None:
        self.code.store(value, self.pointer(value.type), align=1)

    def pointer(self, kind: Any) -> Any:
        return self.code.inttoptr(self.value, kind.as_pointer())

    def _apply(self, instruction: str, other: "Word | int") -> "Word":
        return Word(self.code, getattr(self.code, instruction)(self.value, self.code.word(other).value))


class Function(ir.IRBuilder):  # type: ignore[misc]
    """A C function that takes words and returns one. On x86-64 that also fits pointers, enums and void."""

    def __init__(self, module: ir.Module, name: str, arguments: int) -> None:
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
        super().__init__(function.append_basic_block())
        self.arguments = [Word(self, argument) for argument in function.args]

    def word(self, number: Word | int) -> Word:
        return number if isinstance(number, Word) else Word(self, WORD(number))

    def address(self, of: Any) -> Word:
        return Word(self, self.ptrtoint(of, WORD))

    def give(self, result: Word | int = 0) -> None:
        self.ret(self.word(result).value)

    def variable(self, initial: Any) -> Any:
        with self.goto_entry_block():  # Only these become registers.
            slot = self.alloca(initial.type)
        self.store(initial, slot)
        return slot

    def array(self, words: Sequence[Word | int]) -> Word:
        """The address of these words, on the stack."""
        start = self.address(self.variable(ir.ArrayType(WORD, len(words))(None)))
        for index, word in enumerate(words):
            (start + index * WORD_BYTES).write(self.word(word).value)
        return start

    @contextmanager
    def range(self, start: Word | int, stop: Word, step: int = 1) -> Iterator[Word]:
        """`with` this where Python would have `for`."""
        counter = self.variable(self.word(start).value)
        check, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(check)
        self.position_at_end(check)
        index = Word(self, self.load(counter))
        self.cbranch(index.test("<", stop), body, after)
        self.position_at_end(body)
        yield index
        self.store((index + step).value, counter)
        self.branch(check)
        self.position_at_end(after)

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", fnty=signature), arguments)

    def call_at(self, address: int, *arguments: Word | int) -> Word:
        """Call a C function of this process."""
        function = self.word(address).pointer(ir.FunctionType(WORD, [WORD] * len(arguments)))
        return Word(self, self.call(function, [self.word(argument).value for argument in arguments]))

    def in_every_lane(self, value: Any) -> Any:
        lanes = ir.VectorType(value.type, LANES)(ir.Undefined)
        return self.shuffle_vector(self.insert_element(lanes, value, INT(0)), lanes, INTS(None))


def compile_module(module: ir.Module) -> Any:
    """Machine code for this CPU, which lasts as long as the result does."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    compiled = binding.create_mcjit_compiler(parsed, machine)
    compiled.finalize_object()
    return compiled
