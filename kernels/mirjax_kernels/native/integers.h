// Activations rounded to int8 in blocks, and dot products of bytes. The sums are exact, so all processors agree on them.
#pragma once

#include "transpose.h"

// The consecutive inputs of a row that share a scale.
constexpr int kBlockInputs = 32;

struct RoundedBlock {
  int8_t codes[kBlockInputs];
  float scale;
  int32_t offset;  // Minus the sum of the codes, times a factor. It accounts for the weights' zero point.
};

// Each lane combines the lanes of one of the vectors, which are overwritten.
template <class Combine>
INLINE Ints across_each(Floats (&square)[kLanes], Combine combine) {
  transpose(square);
  Ints result = Ints(square[0]);
  UNROLLED for (int n = 1; n < kLanes; n++) result = combine(result, Ints(square[n]));
  return result;
}

// Rounds from 1 to kLanes blocks. A block's scale is its largest magnitude over 127. A NaN or an infinity becomes the
// scale, and so spreads.
inline void round_blocks(RoundedBlock* blocks, const float* x, Index count, int factor) {
  constexpr int kVectors = kBlockInputs / kLanes;
  constexpr float kLeastPeak = 0x1p-100f;
  auto greater = [](Ints a, Ints b) { return a > b ? a : b; };
  Floats square[kLanes];
  for (Index n = 0; n < kLanes; n++) {
    // As integers, a NaN compares above every number.
    Ints sizes = {};
    const float* own = x + std::min(n, count - 1) * kBlockInputs;
    UNROLLED for (int v = 0; v < kVectors; v++) sizes = greater(Ints(load(own + v * kLanes)) & 0x7fffffff, sizes);
    square[n] = Floats(sizes);
  }
  Ints largest = across_each(square, greater);
  Floats peaks = Floats(largest), inverses = peaks > kLeastPeak ? 127 / peaks : Floats{}, scales = peaks / 127;
  for (Index n = 0; n < count; n++) {
    Words sums = {};
    UNROLLED for (int v = 0; v < kVectors; v++) {
      Floats shifted = multiply_add(load(x + n * kBlockInputs + v * kLanes), all(inverses[n]), all(kRounder));
      LaneBytes codes = low_bytes(Ints(shifted));
      std::memcpy(blocks[n].codes + v * kLanes, &codes, kLanes);
      sums += Words(shifted) - Words(all(kRounder));
    }
    square[n] = Floats(largest[n] < 0x7f800000 ? sums : Words{});
  }
  Words offsets = Words(across_each(square, [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); })) * -factor;
  for (Index n = 0; n < count; n++) blocks[n].scale = scales[n], blocks[n].offset = offsets[n];
}

#if defined(X86) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)))
#define PRODUCTS_OF_BYTES
#elif defined(X86) && (defined(__AVX512BW__) || !defined(__AVX512F__))
#define PRODUCTS_OF_SHORTS
typedef int8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
// Each multiplies its operands, and adds neighbours. The first bytes are unsigned.
#ifdef __AVX512F__
INLINE Shorts dot_pairs(Bytes a, Bytes b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE Ints dot_pairs(Shorts a, Shorts b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
INLINE Bytes with_sign(Bytes x, Bytes signs) { return signs < 0 ? -x : x; }
#else
INLINE Shorts dot_pairs(Bytes a, Bytes b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE Ints dot_pairs(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Bytes with_sign(Bytes x, Bytes signs) { return Bytes(_mm256_sign_epi8(__m256i(x), __m256i(signs))); }
#endif
#endif

// `Dot<kBits>::add` multiplies the four bytes in each lane of `weights` by those of `x`, and adds them to `sums`.
// The weights are those that `operand` gives for signed bytes, which are larger by `kBias`, or else from 0 to 15.
// A block's sums begin as `start` gives them, and `finish` widens them. One of the two adds the `offset`.
template <int kBits>
struct Dot {
#ifdef PRODUCTS_OF_BYTES
  static constexpr int kBias = kBits == 8 ? 128 : 0;
  static INLINE Words operand(Words codes) { return codes ^ 0x80808080; }
  static INLINE Ints start(int32_t offset) { return Ints{} + offset; }
  static INLINE Ints finish(Ints sums, int32_t) { return sums; }
  static INLINE Ints add(Ints sums, Words weights, Words x) {
    // The compiler's own form of this copies the sums between registers.
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
#endif
    return sums;
  }
#else
  static constexpr int kBias = 0;
  static INLINE Words operand(Words codes) { return codes; }
#ifdef PRODUCTS_OF_SHORTS
  static INLINE Ints quads(Shorts sums) { return dot_pairs(sums, Shorts{} + 1); }
  // 16 bits hold a block's 16 products of 4-bit weights. They hold two of 8-bit ones, once the signs have moved to x.
  static INLINE Ints start(int32_t offset) { return kBits == 4 ? Ints{} : Ints{} + offset; }
  static INLINE Ints finish(Ints sums, int32_t offset) { return kBits == 4 ? quads(Shorts(sums)) + offset : sums; }
  static INLINE Ints add(Ints sums, Words weights, Words x) {
    Bytes codes = Bytes(weights);
    if constexpr (kBits == 4) sums = Ints(Shorts(sums) + dot_pairs(codes, Bytes(x)));
    if constexpr (kBits == 8) sums += quads(dot_pairs(with_sign(codes, codes), with_sign(Bytes(x), codes)));
    return in_register(sums);
  }
#else
  static INLINE Ints start(int32_t offset) { return Ints{} + offset; }
  static INLINE Ints finish(Ints sums, int32_t) { return sums; }
  static INLINE Ints add(Ints sums, Words weights, Words x) {
#if defined(__ARM_FEATURE_DOTPROD) && !defined(PORTABLE_LANES)
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(x)));
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
      sums += (Ints(weights << shift) >> 24) * (Ints(x << shift) >> 24);
    }
    return sums;
#endif
  }
#endif
#endif
};
