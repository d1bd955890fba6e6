// Transposes a square of floats in registers.
#pragma once

#include <utility>

#include "vectors.h"

// Interleaves `a` and `b` in units of kUnit lanes. Each span of kSpan lanes comes from its own lower or upper half.
template <int kUnit, int kSpan, int kHalf, int... kLane>
INLINE Floats zipped(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    int half = lane / kSpan * kSpan + kHalf * kSpan / 2;
    return lane / kUnit % 2 * kLanes + half + lane % kSpan / (2 * kUnit) * kUnit + lane % kUnit;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, source(kLane)>::value...});
#endif
}

// Transposes the square of units that `rows[0], rows[kUnit], ...` have in each span of kSpan lanes.
template <int kUnit, int kSpan>
INLINE void transpose_units(Floats* rows) {
  constexpr int kCount = kSpan / kUnit;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLLED for (int round = 1; round < kCount; round *= 2) {
    Floats before[kCount];
    UNROLLED for (int i = 0; i < kCount; i++) before[i] = rows[i * kUnit];
    UNROLLED for (int i = 0; i < kCount / 2; i++) {
      rows[2 * i * kUnit] = zipped<kUnit, kSpan, 0>(before[i], before[i + kCount / 2], lanes);
      rows[(2 * i + 1) * kUnit] = zipped<kUnit, kSpan, 1>(before[i], before[i + kCount / 2], lanes);
    }
  }
}

// The same for whole vectors, whose units have 1, 2 or 4 lanes.
template <int kUnit = 1>
INLINE void transpose(Floats* rows) {
  if constexpr (kUnit < 4) {
    UNROLLED for (int i = 0; i < kLanes; i += 4) transpose_units<kUnit, 4>(rows + i);
  }
  if constexpr (kLanes > 4) {
    UNROLLED for (int i = 0; i < 4; i += kUnit) transpose_units<4, kLanes>(rows + i);
  }
}
