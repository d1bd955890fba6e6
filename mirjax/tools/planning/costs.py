"""Compiles an engine's steps for a target device, and estimates what each would cost there."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import jax

from mirjax.engine.build import Blueprint
from mirjax.runtime.batch import Bucket, buckets, max_positions
from mirjax.runtime.programs import lower
from mirjax.runtime.step import DeviceState, step_program
from mirjax.tools.planning import hlo
from mirjax.tools.planning.counts import MIXERS, MLPS, Counts, Origin, count
from mirjax.tools.planning.peaks import peaks_of
from mirjax.tools.planning.targets import AbsentPlacement, Target
from mirjax.tools.planning.workload import Need, Workload
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels.traffic import Traffic

_GREEDY = {"by_options": 0}
# Top-p rejects at most one draw in 20, so 256 rows need a third attempt in a quarter of steps and a fourth in 1 of 200.
_TOP_K_AND_P = {"by_options": 1, "rejections": 2}
# The estimate's best and worst case: seconds for a launch and for a sync, and shares of peak bandwidth and FLOPs.
_ASSUMPTIONS = (1e-6, 12e-6, 0.9, 0.76), (2.5e-6, 30e-6, 0.78, 0.6)
# The assumed ratio of a GPU's L2 bandwidth to its memory bandwidth.
_CACHE_SPEEDUP = 2
# The assembler reports on every Pallas kernel, and warns of any of XLA's that spills.
_PALLAS_SPILLS = re.compile(r"stack frame, (\d+) bytes spill stores")
_XLA_SPILLS = re.compile(r"spilled to local memory in function '(?!\w*mosaic_gpu)[^']*', (\d+) bytes spill stores")


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The cost of one forward pass on one device. Everything is counted from the compiled program, not timed.

    Attributes:
        greedy, sampling: The counts under greedy decoding, and under top-k 20 with top-p 0.95.
        memory_bytes: The program's temporaries, and the results of two steps in flight.
        new_kernels: The Mosaic GPU kernels that were assembled for it, and not for an earlier program.
        spill_bytes: What those and XLA's own kernels spill from registers.
    """

    work: Workload
    target: Target
    greedy: Counts
    sampling: Counts
    pallas: Traffic
    need: Need
    memory_bytes: int
    new_kernels: int
    spill_bytes: int
    hlo: str = dataclasses.field(repr=False)

    @property
    def moved_bytes(self) -> float:
        """The traffic of weights, KV cache and recurrent state, including any copies of them."""
        return self.greedy.stored_bytes + self.pallas.stored

    @property
    def activation_bytes(self) -> float:
        return self.greedy.activation_bytes + self.pallas.activations

    @property
    def layer_launches(self) -> float:
        """The kernel launches in one layer of the costliest kind."""
        return sum(max(self.greedy.launches[part] / self._layers(part) for part in half) for half in (MIXERS, MLPS))

    @property
    def layer_syncs(self) -> float:
        """The host syncs in one layer of the costliest kind."""
        return sum(max(self.greedy.syncs[part] / self._layers(part) for part in half) for half in (MIXERS, MLPS))

    @property
    def roofline_s(self) -> float:
        bandwidth, flops = self._peaks
        return max(self.need.bytes / bandwidth, self.need.flops / flops)

    @property
    def estimate_s(self) -> tuple[float, float]:
        """The best and worst estimated time. Activations move in separate kernels, so their time is added on."""
        bandwidth, flops = self._peaks
        launches, syncs = self.greedy.launches.total(), self.greedy.syncs.total()
        if self.target.platform == "tpu":
            launches = syncs = 0  # It runs the whole program itself.
        streamed = max(self.moved_bytes, (self.moved_bytes + self.pallas.served) / _CACHE_SPEEDUP)
        best, worst = (
            max(streamed / (of_bandwidth * bandwidth), self.need.flops / (of_flops * flops))
            + self.activation_bytes / (of_bandwidth * bandwidth)
            + launches * launch_s
            + syncs * sync_s
            for launch_s, sync_s, of_bandwidth, of_flops in _ASSUMPTIONS
        )
        return best, worst

    @property
    def _peaks(self) -> tuple[float, float]:
        bandwidth, flops = peaks_of(self.target.device_kind)
        assert bandwidth and flops
        return bandwidth, flops

    def _layers(self, part: str) -> int:
        shape = self.work.model.config
        layers: Any = getattr(shape, "layers", None)
        if layers is None:
            return shape.decoder_layers  # type: ignore[union-attr]
        mixers = ["recurrence" if layer.recurrence else "attention" for layer in layers]
        mlps = ["experts" if layer.experts else "mlp" for layer in layers]
        return max((mixers + mlps).count(part), 1)


def decode(design: Blueprint, requests: int, context: int) -> Workload:
    """The workload of one decode pass, for `requests` requests with `context` tokens each."""
    config = design.config
    choices = [bucket for bucket in buckets(config) if not bucket.checks and bucket.rows >= requests]
    if not choices or requests > config.max_num_seqs:
        raise InvalidArgumentError(
            f"a batch of {requests} is more than this engine's {buckets(config)[-1].rows} rows; "
            "lower --batch_sizes, or raise --config.max_num_seqs"
        )
    return _workload(design, choices[0], requests, 1, min(context, max_positions(config)))


def prefill(design: Blueprint, tokens: int) -> Workload:
    """The workload of prefilling one prompt, or as much of it as fits in a step."""
    config = design.config
    tokens = min(tokens, buckets(config)[-1].tokens, max_positions(config))
    bucket = next(size for size in buckets(config) if not size.checks and not size.decode and size.tokens >= tokens)
    return _workload(design, bucket, 1, tokens, tokens)


def _workload(design: Blueprint, bucket: Bucket, requests: int, queries: int, context: int) -> Workload:
    """An engine that is built for adapters is costed with them."""
    model: Any = design.model
    bucket = bucket._replace(lora=design.config.max_loras is not None)
    return Workload(design.config, model, bucket, requests, queries, context)


def cost_of(work: Workload, placement: AbsentPlacement) -> StepCost:
    """Compiles the same program that an engine would run for the workload, and counts its costs."""
    config, device, target = work.config, placement.device, placement.target
    state = DeviceState.shapes(config, work.model, placement.platform)
    program_spec = step_program(config, work.model, placement, state, work.bucket)
    # Mosaic GPU takes its instructions from the default device.
    with _compiler_output() as log, jax.default_device(device if target.gpu else None):
        compiled = lower(program_spec, placement.mesh).compile()
        log.seek(0)
        output = log.read()
    assembled = _PALLAS_SPILLS.findall(output)
    spills = sum(map(int, assembled + _XLA_SPILLS.findall(output)))
    text, memory = compiled.as_text() or "", compiled.memory_analysis()
    module, branches = hlo.parse(text), work.attention_branches(device)
    weights = program_spec.arguments()[1]
    origins = [Origin.WEIGHT] * len(weights) + [Origin.CACHE] * len(jax.tree.leaves(state.pages))
    greedy, sampling = (count(module, origins, branches | choices) for choices in (_GREEDY, _TOP_K_AND_P))
    assert memory is not None
    needed = memory.temp_size_in_bytes + 2 * (memory.output_size_in_bytes - memory.alias_size_in_bytes)
    pallas = work.pallas_traffic(device, target.cache)
    return StepCost(work, target, greedy, sampling, pallas, work.need(), needed, len(assembled), spills, text)


@contextlib.contextmanager
def _compiler_output() -> Iterator[IO[str]]:
    """Captures the process's stdout and stderr in a file, since the GPU's assembler reports spills only there."""
    streams = 1, 2
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        saved = [os.dup(stream) for stream in streams]
        try:
            for stream in streams:
                os.dup2(log.fileno(), stream)
            yield log
        except Exception:
            log.seek(0)
            os.write(saved[-1], log.read().encode())
            raise
        finally:
            for stream, original in zip(streams, saved, strict=True):
                os.dup2(original, stream)
                os.close(original)
