"""The counting of a compiled program, on one small enough to count by hand."""

import pytest

from mirjax.tools.planning import hlo
from mirjax.tools.planning.counts import Origin, count
from mirjax_kernels.traffic import Copy, Traffic
from mirjax_kernels.traffic import count as count_copies

MIB = 2**20
MODULE = """HloModule jit_step, is_scheduled=true

%cast (p: bf16[4,1024,1024], i: s32[]) -> f32[1024,1024] {
  %p = bf16[4,1024,1024]{2,1,0} parameter(0)
  %i = s32[] parameter(1)
  %layer = bf16[1,1024,1024]{2,1,0} dynamic-slice(%p, %i, %i, %i), dynamic_slice_sizes={1,1024,1024}
  ROOT %wide = f32[1024,1024]{1,0:T(8,128)} convert(%layer)
}

%write (pool: f32[65536,1024], at: s32[], new: f32[256,1024]) -> f32[65536,1024] {
  %pool = f32[65536,1024]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %new = f32[256,1024]{1,0} parameter(2)
  ROOT %put = f32[65536,1024]{1,0} dynamic-update-slice(%pool, %new, %at, %at)
}

%body (state: (bf16[4,1024,1024], f32[65536,1024], f32[256,1024])) -> (bf16[4,1024,1024], f32[65536,1024]) {
  %state = (bf16[4,1024,1024]{2,1,0}, f32[65536,1024]{1,0}, /*index=2*/f32[256,1024]{1,0}) parameter(0)
  %w = bf16[4,1024,1024]{2,1,0} get-tuple-element(%state), index=0
  %cache = f32[65536,1024]{1,0} get-tuple-element(%state), index=1
  %x = f32[256,1024]{1,0} get-tuple-element(%state), index=2
  %zero = s32[] constant(0)
  %copied = f32[1024,1024]{1,0} fusion(%w, %zero), kind=kLoop, calls=%cast, metadata={op_name="jit(step)/mlp/cast"}
  %gemm = (f32[256,1024]{1,0}, s8[33554432]{0}) custom-call(%x, %copied), custom_call_target="__cublas$gemm"
  %y = f32[256,1024]{1,0} get-tuple-element(%gemm), index=0
  %kept = f32[65536,1024]{1,0} fusion(%cache, %zero, %y), calls=%write, metadata={op_name="jit(step)/attention/put"}
  %out = f32[256,1024]{1,0} custom-call(%y, %kept), custom_call_target="mosaic_gpu_v2"
  ROOT %next = (bf16[4,1024,1024]{2,1,0}, f32[65536,1024]{1,0}, f32[256,1024]{1,0}) tuple(%w, %kept, %out)
}

%test (s: (bf16[4,1024,1024], f32[65536,1024], f32[256,1024])) -> pred[] {
  %s = (bf16[4,1024,1024]{2,1,0}, f32[65536,1024]{1,0}, f32[256,1024]{1,0}) parameter(0)
  ROOT %yes = pred[] constant(true)
}

%keep (a: f32[65536,1024]) -> f32[65536,1024] {
  ROOT %a = f32[65536,1024]{1,0} parameter(0)
}

%duplicate (b: f32[65536,1024]) -> f32[65536,1024] {
  %b = f32[65536,1024]{1,0} parameter(0)
  ROOT %twin = f32[65536,1024]{1,0} copy(%b)
}

ENTRY %main (w: bf16[4,1024,1024], cache: f32[65536,1024], x: f32[256,1024]) -> f32[65536,1024] {
  %w = bf16[4,1024,1024]{2,1,0} parameter(0)
  %cache = f32[65536,1024]{1,0} parameter(1)
  %x = f32[256,1024]{1,0} parameter(2)
  %flag = pred[] constant(true)
  %first = (bf16[4,1024,1024]{2,1,0}, f32[65536,1024]{1,0}, f32[256,1024]{1,0}) tuple(%w, %cache, %x)
  %loop = (bf16[4]{0}, f32[4]{0}) while(%first), condition=%test, body=%body, metadata={op_name="j/l/while"}TRIPS
  %pool = f32[65536,1024]{1,0} get-tuple-element(%loop), index=1
  ROOT %c = f32[4]{0} conditional(%flag, %pool, %pool), true_computation=%duplicate, false_computation=%keep, SCOPE
}
""".replace("SCOPE", 'metadata={op_name="jit(step)/sample/twin/cond"}')


def counted(trips="", **choices):
    return count(hlo.parse(MODULE.replace("TRIPS", trips)), [Origin.WEIGHT, Origin.CACHE], choices)


def test_a_loop_of_known_length_repeats_its_launches_and_bytes_with_no_sync():
    counts = counted(', backend_config={"known_trip_count":{"n":"3"}}', twin=0)
    assert (counts.launches, counts.syncs) == ({"mlp": 6, "attention": 6}, {"sample": 1})
    assert counts.pallas_calls == 3 and not counts.unknown_loops
    # A layer is read, written wide and read again; a token's row of the cache is written in place.
    assert counts.stored_bytes == 3 * (2 + 4 + 4 + 1) * MIB and counts.weight_copy_bytes == 3 * 4 * MIB
    assert counts.activation_bytes == pytest.approx(3 * 3 * MIB, abs=100) and counts.largest_matmul_operand == 4 * MIB


def test_a_loop_of_unknown_length_syncs_at_every_test():
    assert counted(l=5).syncs.total() == 5 + 1 + 1 and counted(l=5).pallas_calls == 5
    assert counted().unknown_loops == {"j/l/while"}


def test_a_copy_of_the_pool_counts_only_on_the_branch_that_makes_it():
    assert counted(twin=1).stored_bytes - counted(twin=0).stored_bytes == 2 * 256 * MIB


def test_a_region_that_is_read_again_is_served_only_while_the_cache_holds_it():
    copies = [Copy(region, 10, stored=True) for region in "ababcab"] + [Copy(None, 3, stored=False)] * 2
    assert count_copies(copies, 30) == Traffic(stored=30, activations=6, served=40)
    assert count_copies(copies, 20) == Traffic(stored=50, activations=6, served=20)
    assert count_copies(copies, 0) == Traffic(stored=70, activations=6)
