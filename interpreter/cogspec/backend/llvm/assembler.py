"""Writes one function as LLVM IR text. Only numbers and generated names enter it, never a user's text."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod

from cogspec.backend.llvm.loop_nests import LANE_COUNT

DOUBLES, INTEGERS, MASK = (f"<{LANE_COUNT} x {element}>" for element in ("double", "i64", "i1"))

_MAX_BLOCK_LENGTH = 400  # instruction scheduling takes time quadratic in the length of a basic block
_MAX_INLINED_INSTRUCTIONS = 1500  # of the functions that `emit_function` expands, before it emits calls instead

type Index = int | str  # an i64: a constant, or the name of a register


@dataclass
class LoopVariable:
    """A loop replaces the initial `value` by that of the current iteration, and its body by that of the next."""

    value: Vector


class Assembler:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._registers: dict[str, str] = {}  # by instruction, for those that dominate the current block
        self._block, self._block_start = "entry", 0
        self._definitions: dict[str, str] = {}
        self._inlined_count = 0

    def format_module(self, signature: str) -> str:
        header = [
            "@one = private constant i8 1",
            *sorted(self._declarations),
            *self._definitions.values(),
            f"define {signature} {{",
            "entry:",
        ]
        return "\n".join([*header, *self._lines, "br label %return", "return:", "ret void", "}"])

    def declare_symbol(self, name: str) -> str:
        """Return a pointer to the external data `name`, whose address the linker supplies."""
        self._declarations.add(f"@{name} = external global double")
        return f"@{name}"

    def emit_statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(self, instruction: str) -> str:
        """Append `instruction`, and return the register that holds its result."""
        if len(self._lines) - self._block_start > _MAX_BLOCK_LENGTH:
            self._split_block()
        register = f"%v{len(self._lines)}"
        self._lines.append(f"{register} = {instruction}")
        return register

    def _split_block(self) -> None:
        """Start a new basic block, behind a test that always passes but that LLVM cannot remove."""
        label = self._block = f"block{len(self._lines)}"
        self._lines += [
            f"%{label}.flag = load volatile i8, ptr @one",
            f"%{label}.test = icmp ne i8 %{label}.flag, 0",
            f"br i1 %{label}.test, label %{label}, label %return",
            f"{label}:",
        ]
        self._block_start = len(self._lines)

    def emit_pure(self, instruction: str) -> str:
        """Like `emit_value`, but reuse the result of an identical `instruction`."""
        if instruction not in self._registers:
            self._registers[instruction] = self.emit_value(instruction)
        return self._registers[instruction]

    def emit_call(self, function: str, value_type: str, *arguments: str) -> str:
        """Call the pure `function`, whose `arguments` and result all have `value_type`."""
        self._declarations.add(f"declare {value_type} @{function}({', '.join([value_type] * len(arguments))})")
        return self.emit_pure(f"call {value_type} @{function}({', '.join(f'{value_type} {x}' for x in arguments)})")

    def emit_function(self, name: str, emit_body: Callable[..., Vector], arguments: Sequence[Vector]) -> Vector:
        """Return `emit_body` of `arguments`: inline at first, and then as a call of `name`, which compiles faster."""
        if self._inlined_count < _MAX_INLINED_INSTRUCTIONS:
            line_count, result = len(self._lines), emit_body(*arguments)
            self._inlined_count += len(self._lines) - line_count
            return result
        if name not in self._definitions:
            body, formals = Assembler(), [f"%argument{index}" for index in range(len(arguments))]
            result = emit_body(*[Vector(body, formal) for formal in formals])
            self._declarations |= body._declarations
            header = f"define private {DOUBLES} @vector.{name}({', '.join(f'{DOUBLES} {x}' for x in formals)}) {{"
            self._definitions[name] = "\n".join([header, *body._lines, f"ret {DOUBLES} {result.register}", "}"])
        actuals = ", ".join(f"{DOUBLES} {argument.register}" for argument in arguments)
        return Vector(self, self.emit_pure(f"call {DOUBLES} @vector.{name}({actuals})"))

    @contextmanager
    def emit_loop(self, start: Index, stop: Index, variables: Sequence[LoopVariable] = ()) -> Iterator[str]:
        """Repeat the code emitted inside for each index from `start` up to `stop`, which must be greater."""
        label, outer_registers = f"loop{len(self._lines)}", dict(self._registers)
        index = f"%{label}.index"
        self._lines += [
            f"br label %{label}",
            f"{label}:",
            f"{index} = phi i64 [{start}, %{self._block}], [{index}.next, %{label}.latch]",
        ]
        phis = [f"%{label}.variable{position}" for position in range(len(variables))]
        for phi, variable in zip(phis, variables, strict=True):
            initial, variable.value = variable.value.register, Vector(self, phi)
            self._lines.append(f"{phi} = phi {DOUBLES} [{initial}, %{self._block}], [{phi}.next, %{label}.latch]")
        self._block = label
        yield index
        for phi, variable in zip(phis, variables, strict=True):
            self._lines.append(f"{phi}.next = bitcast {DOUBLES} {variable.value.register} to {DOUBLES}")
        self._lines += [f"br label %{label}.latch", f"{label}.latch:", f"{index}.next = add nsw i64 {index}, 1"]
        self._block_start = len(self._lines)  # the phi names the latch, which must therefore stay one block
        is_inside = self.emit_value(f"icmp slt i64 {index}.next, {stop}")
        self._lines += [f"br i1 {is_inside}, label %{label}, label %{label}.exit", f"{label}.exit:"]
        self._block, self._registers = f"{label}.exit", outer_registers

    def add_indices(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left + right
        return left if right == 0 else right if left == 0 else self.emit_pure(f"add nsw i64 {left}, {right}")

    def multiply_indices(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        return 0 if 0 in (left, right) else left if right == 1 else self.emit_pure(f"mul nsw i64 {left}, {right}")

    def offset_pointer(self, pointer: str, offset: Index) -> str:
        """Return the address `offset` 8-byte elements after `pointer`."""
        return self.emit_pure(f"getelementptr double, ptr {pointer}, i64 {offset}") if offset != 0 else pointer

    def splat_scalar(self, register: str) -> Vector:
        first = self.emit_pure(f"insertelement {DOUBLES} poison, double {register}, i32 0")
        mask = f"<{LANE_COUNT} x i32> zeroinitializer"
        return Vector(self, self.emit_pure(f"shufflevector {DOUBLES} {first}, {DOUBLES} poison, {mask}"))

    def extract_lanes(self, vector: str, vector_type: str = DOUBLES) -> list[str]:
        return [self.emit_pure(f"extractelement {vector_type} {vector}, i32 {lane}") for lane in range(LANE_COUNT)]

    def pack_lanes(self, registers: list[str]) -> Vector:
        vector = "poison"
        for lane, register in enumerate(registers):
            vector = self.emit_pure(f"insertelement {DOUBLES} {vector}, double {register}, i32 {lane}")
        return Vector(self, vector)


def format_vector(value: Vector | float) -> str:
    if isinstance(value, Vector):
        return value.register
    return f"splat (double 0x{struct.pack('>d', value).hex()})"


class Vector:
    """A register of doubles, or of Booleans after a comparison. Its operators emit instructions, as in numpy."""

    __slots__ = ("assembler", "register")

    def __init__(self, assembler: Assembler, register: str) -> None:
        self.assembler, self.register = assembler, register

    def _emit_binary(self, opcode: str, other: Vector | float, is_reflected: bool = False) -> Vector:
        operands = (self.register, format_vector(other))[:: -1 if is_reflected else 1]
        value_type = MASK if opcode in ("and", "or") else DOUBLES
        return Vector(self.assembler, self.assembler.emit_pure(f"{opcode} {value_type} {', '.join(operands)}"))

    def __neg__(self) -> Vector:
        return Vector(self.assembler, self.assembler.emit_pure(f"fneg {DOUBLES} {self.register}"))

    def __abs__(self) -> Vector:
        return Vector(self.assembler, self.assembler.emit_call("llvm.fabs", DOUBLES, self.register))

    # No fast-math flag is set: they would remove NaN checks, and fusing would change which differences are 0.
    __add__ = __radd__ = partialmethod(_emit_binary, "fadd")
    __mul__ = __rmul__ = partialmethod(_emit_binary, "fmul")
    __sub__, __rsub__ = partialmethod(_emit_binary, "fsub"), partialmethod(_emit_binary, "fsub", is_reflected=True)
    __truediv__ = partialmethod(_emit_binary, "fdiv")
    __rtruediv__ = partialmethod(_emit_binary, "fdiv", is_reflected=True)
    __lt__, __le__ = partialmethod(_emit_binary, "fcmp olt"), partialmethod(_emit_binary, "fcmp ole")
    __gt__, __ge__ = partialmethod(_emit_binary, "fcmp ogt"), partialmethod(_emit_binary, "fcmp oge")
    __eq__ = partialmethod(_emit_binary, "fcmp oeq")  # type: ignore[assignment]
    __ne__ = partialmethod(_emit_binary, "fcmp une")  # type: ignore[assignment]
    __and__, __or__ = partialmethod(_emit_binary, "and"), partialmethod(_emit_binary, "or")
