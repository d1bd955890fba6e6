"""The memory traffic of one XLA kernel, which may read only a slice of an operand, or update one in place."""

import collections
from typing import NamedTuple

from mirjax.tools.planning.hlo import Computation, Instruction, Module, Shape, arrays_in

_SLICES = "slice", "dynamic-slice", "gather"
# For each, the operand that holds the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
_SUMS = "dot", "convolution", "reduce", "reduce-window", "sort", "custom-call"
_INDEX_DTYPES = "pred", "s32", "s64"


class Result(NamedTuple):
    """An array that a kernel writes `bytes` of. For an update in place, `operand` is the operand's index."""

    shape: Shape
    bytes: float
    operand: int | None = None


class Access(NamedTuple):
    """A kernel's memory traffic.

    Attributes:
        reads: The bytes read of each operand.
        results: The arrays written.
        multiplies: Whether it contains a matmul.
        moves: Whether it only selects, rearranges or casts blocks of values, as a copy does.
    """

    reads: list[float]
    results: list[Result]
    multiplies: bool
    moves: bool


def access_of(module: Module, caller: Computation, instruction: Instruction) -> Access:
    if instruction.opcode == "fusion":
        body = module.computations[instruction.called("calls")[0]]
    else:
        body = _alone(caller, instruction)
    inside = instructions_in(module, body)
    target = "".join(op.target for op in inside)
    root = body.instructions[body.root]
    roots = [body.instructions[name] for name in root.operands] if root.opcode == "tuple" else [root]
    results = [result for op in roots for result in _results(body, op)]
    if target and results[1:] and results[-1].shape.dtype in ("s8", "u8"):
        results[-1] = results[-1]._replace(bytes=0)  # A library's workspace.
    multiplies = "cublas" in target or any(op.opcode in ("dot", "convolution") for op in inside)
    of_values = (op for op in inside if arrays_in(op.shape)[0].dtype not in _INDEX_DTYPES)
    moves = not multiplies and not any(op.opcode in _SUMS or _is_lookup(op) for op in of_values)
    return Access(_reads(module, body), results, multiplies, moves)


def instructions_in(module: Module, body: Computation) -> list[Instruction]:
    """The instructions of a computation, and of the fusions nested in it."""
    nested = (op.called("calls")[0] for op in body.instructions.values() if op.opcode == "fusion")
    inner = [op for name in nested for op in instructions_in(module, module.computations[name])]
    return [*body.instructions.values(), *inner]


def _alone(caller: Computation, instruction: Instruction) -> Computation:
    """Wraps an unfused instruction as the body of a fusion."""
    shapes = (caller.instructions[name].shape for name in instruction.operands)
    body = {f"p{n}": Instruction(f"p{n}", "parameter", shape, str(n), "") for n, shape in enumerate(shapes)}
    body["root"] = instruction._replace(name="root", arguments=" ".join(f"%{name}" for name in body))
    return Computation(body, "root")


def _reads(module: Module, body: Computation) -> list[float]:
    """The bytes read of each parameter. It works back from the root, finding the share of each value that is used."""
    shares: dict[str, float] = collections.defaultdict(float, {body.root: 1.0})
    for instruction in reversed(body.instructions.values()):
        share, operands = min(shares[instruction.name], 1), instruction.operands
        needed = share * _elements(instruction)
        inner = _reads(module, module.computations[name[0]]) if (name := instruction.called("calls")) else None
        for number, operand in enumerate(body.instructions[name] for name in operands):
            if inner is not None:
                shares[operand.name] += share * inner[number] / max(_bytes(operand), 1)
            elif number == 0 and instruction.opcode in _UPDATES:
                continue
            elif (number == 0 and instruction.opcode in _SLICES) or instruction.opcode == "broadcast":
                shares[operand.name] += needed / max(_elements(operand), 1)
            else:
                shares[operand.name] += share
    return [min(shares[parameter.name], 1) * _bytes(parameter) for parameter in body.parameters]


def _results(body: Computation, root: Instruction) -> list[Result]:
    update = updated = _unwrapped(body, root)
    written = 0.0
    while updated.opcode in _UPDATES:
        written += _bytes(body.instructions[updated.operands[_UPDATES[updated.opcode]]])
        updated = _unwrapped(body, body.instructions[updated.operands[0]])
    if updated is not update and updated.opcode == "parameter" and isinstance(root.shape, Shape):
        return [Result(root.shape, written, int(updated.arguments))]
    return [Result(shape, shape.bytes) for shape in arrays_in(root.shape)]


def _unwrapped(body: Computation, instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = body.instructions[instruction.operands[0]]
    return instruction


def _is_lookup(instruction: Instruction) -> bool:
    """Whether it gathers single rows, as of an embedding table."""
    sizes = instruction.find(r"slice_sizes=\{([\d,]+)\}") if instruction.opcode == "gather" else None
    return sizes is not None and sum(size != "1" for size in sizes.split(",")) <= 1


def _elements(instruction: Instruction) -> int:
    return sum(shape.elements for shape in arrays_in(instruction.shape))


def _bytes(instruction: Instruction) -> float:
    return sum(shape.bytes for shape in arrays_in(instruction.shape))
