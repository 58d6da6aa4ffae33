"""Reading the text of a program that XLA has compiled, which is in its language HLO."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_TABLE_ROW = re.compile(r"(\d+) (.*)")
# These read all of their operand only if all of their own result is read.
_TRANSPARENT = ("bitcast", "reshape", "transpose", "copy", "convert")
_SLICES = ("slice", "dynamic-slice", "gather")


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


class Array(NamedTuple):
    dtype: str  # As HLO spells it: f32, bf16, f8e4m3fn, s32, pred.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = 8 if self.dtype == "pred" else numbers(self.dtype)[0]
        return self.size * bits // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a program: `%name = arrays kind(arguments), attributes`."""

    name: str
    arrays: tuple[Array, ...]  # The result; several if it is a tuple.
    kind: str
    arguments: str
    attributes: str

    @functools.cached_property
    def operand_names(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @functools.cached_property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    def attribute(self, pattern: str) -> str:
        """Returns the first group of `pattern` in the attributes, or the empty string."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def callee(self) -> str:
        """The computation that a loop, a call or a fusion runs."""
        return self.attribute(r"\b(?:body|calls|to_apply)=%([\w.-]+)")

    @property
    def trip_count(self) -> int | None:
        """How often a loop runs its body, if the compiler knows."""
        count = self.attribute(r'known_trip_count":\{"n":"(\d+)')
        return int(count) if count else None

    @property
    def scopes(self) -> str:
        """The names of the JAX functions and `jax.named_scope`s that it came from, joined by slashes."""
        return self.attribute(r'op_name="(.*?)"')


class Program:
    """A program's computations, each with its instructions in the order that they run."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        self.roots: dict[str, Instruction] = {}  # The result of each computation.
        self.instructions: dict[str, Instruction] = {}
        self.users: dict[str, list[Instruction]] = defaultdict(list)
        self._tables: dict[str, dict[int, str]] = defaultdict(dict)  # Of the Python frames that made the program.
        self.entry = computation = table = ""
        for line in text.splitlines():
            if line in _TABLES:
                table = line
            elif row := _TABLE_ROW.match(line):
                self._tables[table][int(row[1])] = row[2]
            elif header := _COMPUTATION.match(line):
                computation = header[2]
                self.computations[computation] = []
                if header[1]:
                    self.entry = computation
            elif found := _INSTRUCTION.match(line):
                is_root, name, result, kind, arguments, attributes = found.groups("")
                arrays = tuple(Array(dtype, tuple(numbers(shape))) for dtype, shape in _ARRAY.findall(result))
                instruction = self.instructions[name] = Instruction(name, arrays, kind, arguments, attributes)
                self.computations[computation].append(instruction)
                if is_root:
                    self.roots[computation] = instruction
                for operand in set(instruction.operand_names):
                    self.users[operand].append(instruction)

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operand_names]

    def frames(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """Yields the file and line of each Python call that led to `instruction`, from the innermost."""
        frame = int(instruction.attribute(r"stack_frame_id=(\d+)") or 0)
        while frame in self._tables["StackFrames"]:
            location, parent = numbers(self._tables["StackFrames"][frame])
            file, _, line, *_ = numbers(self._tables["FileLocations"][location])
            yield self._tables["FileNames"][file].strip('"'), line
            frame = parent - 1  # XLA prints a parent's number one too high.

    def walk(self, computation: str, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Yields each instruction that runs, with how often. A loop whose trip count is not known counts once."""
        for instruction in self.computations[computation]:
            yield instruction, times
            if instruction.kind in ("while", "call"):
                yield from self.walk(instruction.callee, times * (instruction.trip_count or 1))

    def parameters(self, fusion: Instruction) -> list[Instruction]:
        """Returns what stands for each of a fusion's operands inside it."""
        inside = [one for one in self.computations[fusion.callee] if one.kind == "parameter"]
        return sorted(inside, key=lambda parameter: int(parameter.arguments))

    def needed_bytes(self, array: Instruction) -> int:
        """Returns how much of the result of `array` is read. It is all, unless every user takes only a slice."""
        needed = []
        for user in self.users[array.name]:
            if user.kind in _SLICES and user.operand_names[0] == array.name:
                needed.append(user.bytes)
            elif user.kind in _TRANSPARENT:
                needed.append(self.needed_bytes(user) * array.bytes // max(user.bytes, 1))
            elif user.kind == "fusion":
                pairs = zip(user.operand_names, self.parameters(user), strict=True)
                needed += [self.needed_bytes(parameter) for name, parameter in pairs if name == array.name]
            else:
                return array.bytes
        # Slices at fixed places are of different parts. Other users mostly read the same one.
        are_parts = all(user.kind == "slice" for user in self.users[array.name])
        return min(array.bytes, sum(needed) if are_parts and needed else max(needed, default=array.bytes))
