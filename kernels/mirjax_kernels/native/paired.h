// int8 dot products with half the multiplications, for an x86 processor that has no instruction for them.
//
// There a product of bytes takes three operations on the few units that multiply. Winograd's identity,
//
//     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1,
//
// takes one, as the last two terms are known once for each column and once for each row. The sums are exact, so the
// results have the bits of the plain products. Both sides are first widened to 16 bits.
#pragma once

#include "strips.h"

#ifdef PRODUCTS_OF_SHORTS

namespace paired {

constexpr int kRuns = kBlockInputs / 4, kVectors = 2;
// With fewer, widening the columns costs more than it saves.
constexpr int kFewestRows = 16;

// Bytes 0 and 2 of each lane, and bytes 1 and 3.
INLINE Shorts evens(Shorts bytes) { return bytes << 8 >> 8; }
INLINE Shorts odds(Shorts bytes) { return bytes >> 8; }

// A block of one row. Each run of 4 inputs has its even codes in one word, and its odd ones in another.
struct Row {
  uint32_t even[kRuns], odd[kRuns];
  float scale;
  int32_t own_products;

  INLINE void widen(const RoundedBlock& block) {
    __m256i bytes = bits_at<__m256i>(block.codes);
    __m256i low = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8), high = _mm256_srai_epi16(bytes, 8);
    std::memcpy(even, &low, sizeof even), std::memcpy(odd, &high, sizeof odd);
    __m256i products = _mm256_madd_epi16(low, high);
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(products), _mm256_extracti128_si256(products, 1));
    __m128i two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    scale = block.scale, own_products = _mm_cvtsi128_si32(two) + _mm_extract_epi32(two, 1);
  }
};

// A block of a tile's columns, less their zero points.
struct Block {
  Shorts even[kRuns][kVectors], odd[kRuns][kVectors];
  Floats scales[kVectors];
  Ints own_products[kVectors];
};

inline void widen(Block* to, const Strips& weight, const Columns<kVectors>& columns) {
  for (Index group = 0, at = 0; group < weight.groups * kStrip; group += kStrip) {
    for (Block* end = to + weight.group_blocks; to < end; to++, at += kRuns * Lanes<int8_t>::kBytes) {
      UNROLLED for (int v = 0; v < kVectors; v++) {
        Ints zero = weight.zeros ? __builtin_convertvector(load(weight.zeros + columns.scales[v] + group), Ints) : Ints{};
        Shorts zeros = Shorts((zero & 0xffff) | zero << 16);
        Ints products = {};
        UNROLLED for (int run = 0; run < kRuns; run++) {
          Shorts bytes = bits_at<Shorts>(columns.codes[v] + at + run * Lanes<int8_t>::kBytes);
          Shorts even = evens(bytes) - zeros, odd = odds(bytes) - zeros;
          to->even[run][v] = even, to->odd[run][v] = odd, products += dot_pairs(even, odd);
        }
        to->scales[v] = weight.scales_at(columns.scales[v] + group), to->own_products[v] = -products;
      }
    }
  }
}

// Adds the products of one block of kRows rows, which are `stride` apart.
template <int kRows>
INLINE void add(Floats (&totals)[kRows][kVectors], const Row* x, Index stride, const Block& block, bool scaled_last) {
  Ints sums[kRows][kVectors];
  UNROLLED for (int n = 0; n < kRows * kVectors; n++) {
    sums[n / kVectors][n % kVectors] = block.own_products[n % kVectors] - x[n / kVectors * stride].own_products;
  }
  UNROLLED for (int run = 0; run < kRuns; run++) {
    Shorts even[kVectors], odd[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      even[v] = in_register(block.even[run][v]), odd[v] = in_register(block.odd[run][v]);
    }
    UNROLLED for (int i = 0; i < kRows; i++) {
      Shorts x_even = Shorts(Words{} + x[i * stride].even[run]), x_odd = Shorts(Words{} + x[i * stride].odd[run]);
      UNROLLED for (int v = 0; v < kVectors; v++) {
        sums[i][v] = in_register(sums[i][v] + dot_pairs(even[v] + x_odd, odd[v] + x_even));
      }
    }
  }
  auto add_scaled = [&](auto scales) __attribute__((always_inline)) {
    UNROLLED for (int i = 0; i < kRows; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) {
        Floats exact = __builtin_convertvector(sums[i][v], Floats);
        totals[i][v] = multiply_add(exact, scales(v) * all(x[i * stride].scale), totals[i][v]);
      }
    }
  };
  scaled_last ? add_scaled([](int) { return 1.f; }) : add_scaled([&](int v) { return block.scales[v]; });
}

}  // namespace paired

#endif
