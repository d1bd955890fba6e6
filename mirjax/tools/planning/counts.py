"""Walks a compiled HLO program as one run would, and counts its kernel launches, host syncs and memory traffic."""

import collections
import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.tools.planning.access import Access, access_of, instructions_in
from mirjax.tools.planning.hlo import Computation, Instruction, Module, Shape, arrays_in

# The named scopes of a layer's two halves: the token mixer and the MLP.
MIXERS, MLPS = ("attention", "recurrence"), ("mlp", "experts")
_PART = re.compile(rf"/({'|'.join([*MIXERS, *MLPS, 'embed', 'logits', 'sample'])})(?:/|$)")
# This loop's last test of its condition is once for a step, so it is not counted against a token.
_DECODE_LOOP = "decode_loop"
_FREE = "constant", "after-all", "partition-id", "replica-id"
_VIEWS = "bitcast", "opt-barrier", "add-dependency"
_PALLAS_TARGETS = "mosaic_gpu", "tpu_custom_call"
# A kernel that reads little else is copying a weight or a cache.
_COPY_SHARE = 0.9
# Smaller copies, such as a norm's scale in float32, count only among the bytes.
_LEAST_WEIGHT_COPY = 2**20


class Origin(enum.Enum):
    """What an array holds. A copy of a weight or of a cache keeps its origin."""

    WEIGHT = enum.auto()
    CACHE = enum.auto()
    ACTIVATION = enum.auto()


@dataclasses.dataclass
class Counts:
    """The totals of one run. Launches and syncs are keyed by part of the step. The bytes exclude Pallas calls.

    Attributes:
        stored_bytes: Weights, KV cache and recurrent state that are read or written, and any copies of them.
        weight_copy_bytes: What is written in copies of weights, such as a cast that no matmul fused.
        largest_matmul_operand: The size in bytes of that operand, which XLA allocates again to autotune the matmul.
        unknown_loops: The scopes of loops whose length depends on the data. Each counts as one iteration.
    """

    launches: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    syncs: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    pallas_calls: int = 0
    stored_bytes: float = 0
    activation_bytes: float = 0
    weight_copy_bytes: float = 0
    largest_matmul_operand: float = 0
    unknown_loops: set[str] = dataclasses.field(default_factory=set)


def count(module: Module, origins: Sequence[Origin], choices: Mapping[str, int]) -> Counts:
    """Counts the costs of one run of the module.

    Every conditional, and every test of a loop of unknown length, counts as a host sync, though XLA keeps some
    conditionals on the device.

    Args:
        origins: What the first parameters hold. Any others are activations.
        choices: By the name of the enclosing scope, the branch that a conditional takes or a loop's trip count. Any
            other conditional takes its last branch.
    """
    walk = _Walk(module, choices)
    others = [Origin.ACTIVATION] * (len(module.entry.parameters) - len(origins))
    walk.run(module.entry, [*origins, *others], 1)
    return walk.counts


class _Walk:
    """An abstract interpreter of HLO, in which a value is an `Origin`, or a list of values for a tuple."""

    def __init__(self, module: Module, choices: Mapping[str, int]) -> None:
        self.module, self.choices, self.counts = module, {_DECODE_LOOP: 1, **choices}, Counts()
        self.part = "other"

    def run(self, computation: Computation, arguments: Sequence[Any], times: int) -> Any:
        values: dict[str, Any] = {}
        for name, instruction in computation.instructions.items():
            opcode, operands = instruction.opcode, [values[operand] for operand in instruction.operands]
            if opcode == "parameter":
                values[name] = arguments[int(instruction.arguments)]
            elif opcode == "tuple":
                values[name] = operands
            elif opcode == "get-tuple-element":
                values[name] = _element(operands[0], int(instruction.find(r"index=(\d+)") or 0))
            elif opcode in _VIEWS or opcode.endswith("-done"):
                values[name] = operands[0]
            elif opcode in _FREE:
                values[name] = Origin.ACTIVATION
            elif opcode == "call":
                values[name] = self.run(self._called(instruction, "to_apply")[0], operands, times)
            elif opcode == "while":
                values[name] = self._loop(instruction, operands, times)
            elif opcode == "conditional":
                values[name] = self._branch(instruction, operands, times)
            else:
                values[name] = self._launch(computation, instruction, operands, times)
        return values[computation.root]

    def _loop(self, instruction: Instruction, operands: list[Any], times: int) -> Any:
        self._enter(instruction)
        if known := instruction.find(r'"known_trip_count":\{"n":"(\d+)"'):
            trips = int(known)
        else:
            label = _label(instruction)
            if label not in self.choices:
                self.counts.unknown_loops.add(instruction.scope)
            trips = self.choices.get(label, 1)
            tests = trips if label == _DECODE_LOOP else trips + 1
            self.counts.syncs[self.part] += times * tests
            self.run(self._called(instruction, "condition")[0], operands, times * tests)
        return self.run(self._called(instruction, "body")[0], operands, times * trips)

    def _branch(self, instruction: Instruction, operands: list[Any], times: int) -> Any:
        self._enter(instruction)
        self.counts.syncs[self.part] += times
        branches, arguments = self._called(instruction, "branch_computations"), operands[1:]
        if not branches:
            branches = self._called(instruction, "false_computation") + self._called(instruction, "true_computation")
            arguments.reverse()
        taken = min(self.choices.get(_label(instruction), len(branches)), len(branches) - 1)
        return self.run(branches[taken], [arguments[taken]], times)

    def _launch(self, caller: Computation, instruction: Instruction, operands: list[Any], times: int) -> Any:
        self._enter(instruction)
        self.counts.launches[self.part] += times
        # XLA may wrap a custom call in a fusion, with the slices that it takes.
        if any(op.target.startswith(_PALLAS_TARGETS) for op in self._with_fused(instruction)):
            self.counts.pallas_calls += times
            results = _aliased(instruction, operands)
        else:
            access = access_of(self.module, caller, instruction)
            results = self._move(access, [_element(operand, 0) for operand in operands], times)
            if access.multiplies and times:
                shapes = (
                    shape for name in instruction.operands for shape in arrays_in(caller.instructions[name].shape)
                )
                largest = max(shape.bytes for shape in shapes)
                self.counts.largest_matmul_operand = max(self.counts.largest_matmul_operand, largest)
        return results[0] if isinstance(instruction.shape, Shape) else results

    def _move(self, access: Access, origins: list[Origin], times: int) -> list[Origin]:
        """Counts a kernel's bytes, and returns the origins of its results."""
        read = dict.fromkeys(Origin, 0.0)
        for origin, size in zip(origins, access.reads, strict=True):
            read[origin] += size
            self._add(origin, times * size)
        main = max(read, key=read.__getitem__)
        copies = access.moves and read[main] >= _COPY_SHARE * sum(read.values()) > 0
        results = []
        for shape, size, operand in access.results:
            if operand is not None:
                origin = origins[operand]
            else:
                # A cast or an unpacking widens each byte to at most eight. A broadcast makes many more.
                origin = main if copies and shape.bytes <= 8 * read[main] else Origin.ACTIVATION
            if origin is Origin.WEIGHT and size >= _LEAST_WEIGHT_COPY:
                self.counts.weight_copy_bytes += times * size
            self._add(origin, times * size)
            results.append(origin)
        return results

    def _add(self, origin: Origin, size: float) -> None:
        if origin is Origin.ACTIVATION:
            self.counts.activation_bytes += size
        else:
            self.counts.stored_bytes += size

    def _enter(self, instruction: Instruction) -> None:
        """Sets the current part of the step from an instruction's scope. One with no scope keeps the previous part."""
        scopes = (op.scope for op in self._with_fused(instruction) if op.scope.startswith("jit("))
        if scope := next(scopes, None):
            found = _PART.search(scope)
            self.part = found[1] if found else "other"

    def _with_fused(self, instruction: Instruction) -> list[Instruction]:
        """The instruction, and then any that are fused into it, from last to first."""
        inside = [op for body in self._called(instruction, "calls") for op in instructions_in(self.module, body)]
        return [instruction, *reversed(inside)]

    def _called(self, instruction: Instruction, attribute: str) -> list[Computation]:
        return [self.module.computations[name] for name in instruction.called(attribute)]


def _label(instruction: Instruction) -> str:
    """The scope directly around a loop or a conditional."""
    return instruction.scope.rpartition("/")[0].rpartition("/")[2]


def _element(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list) else value


def _aliased(instruction: Instruction, operands: list[Any]) -> list[Origin]:
    """The origins of a custom call's results, of which some may be its operands, updated in place."""
    results = [Origin.ACTIVATION] * len(arrays_in(instruction.shape))
    aliasing = instruction.find(r"output_to_operand_aliasing=\{(.*?\))\}") or ""
    for result, operand in re.findall(r"\{(\d*)\}: \((\d+),", aliasing):
        results[int(result or 0)] = operands[int(operand)]
    return results
