"""Parses the text of an optimised HLO module into computations, instructions and shapes."""

import math
import re
from typing import Any, NamedTuple

_HEADER = re.compile(r"^(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)?(.*)$")
_SHAPE_TOKEN = re.compile(r"[()]|([a-z]\w*)\[([\d,]*)\]")
_LAYOUT = re.compile(r"\{[^}]*\}")
_NAME = re.compile(r"%([\w.\-]+)")
# A Pallas kernel's whole code follows as an attribute.
_LONGEST_ATTRIBUTES = 4000


class Shape(NamedTuple):
    """The shape of one array. A tuple's shape is a list of shapes."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def itemsize(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def bytes(self) -> float:
        return self.elements * self.itemsize


class Instruction(NamedTuple):
    """One HLO instruction. `arguments` is the text in its parentheses, and `attributes` the text after them."""

    name: str
    opcode: str
    shape: Any
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def scope(self) -> str:
        """The JAX scopes around the operation that it came from."""
        return self.find(r'op_name="([^"]*)"') or ""

    @property
    def target(self) -> str:
        """What a custom call calls."""
        return self.find(r'custom_call_target="([^"]*)"') or ""

    def find(self, pattern: str) -> str | None:
        """The pattern's first group among the attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def called(self, attribute: str) -> list[str]:
        """The computations that an attribute, such as `body`, names."""
        return _NAME.findall(self.find(rf"\b{attribute}=(\{{[^}}]*\}}|%[\w.\-]+)") or "")


class Computation(NamedTuple):
    """An HLO computation: its instructions by name, in execution order, and the name of its root."""

    instructions: dict[str, Instruction]
    root: str

    @property
    def parameters(self) -> list[Instruction]:
        found = (op for op in self.instructions.values() if op.opcode == "parameter")
        return sorted(found, key=lambda op: int(op.arguments))


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: Computation


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    instructions: dict[str, Instruction] = {}
    name = entry = root = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            name, instructions = header[2], {}
            entry = name if header[1] else entry
        elif name and (found := _INSTRUCTION.match(line)):
            is_root, result, shape, opcode, arguments, attributes = found.groups()
            attributes = attributes[:_LONGEST_ATTRIBUTES]
            instructions[result] = Instruction(result, opcode, _parse_shape(shape), arguments, attributes)
            root = result if is_root else root
        elif name and line == "}":
            computations[name], name = Computation(instructions, root), ""
    if entry not in computations:
        raise ValueError("the text holds no HLO module with an entry computation")
    return Module(computations, computations[entry])


def arrays_in(shape: Any) -> list[Shape]:
    return [shape] if isinstance(shape, Shape) else [array for part in shape for array in arrays_in(part)]


def _parse_shape(text: str) -> Any:
    open_tuples: list[list[Any]] = [[]]
    for token in _SHAPE_TOKEN.finditer(_LAYOUT.sub("", text)):
        if token[0] == "(":
            open_tuples.append([])
        elif token[0] == ")":
            finished = open_tuples.pop()
            open_tuples[-1].append(finished)
        else:
            open_tuples[-1].append(Shape(token[1], tuple(int(size) for size in token[2].split(",") if size)))
    return open_tuples[0][0]
