// Vectors of floats as wide as the processor's, and the inner loops that the kernels share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "scalars.h"

// PORTABLE_LANES lets a test run the code of other processors.
#if defined(PORTABLE_LANES)
constexpr int kLanes = PORTABLE_LANES;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define X86
#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kLanes = 4;
#else
#error "the processor has neither AVX2 nor NEON"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef float Four __attribute__((vector_size(16)));

// Twelve sums and their operands fill AVX2's 16 registers. AVX-512 has room for more.
constexpr bool kRoomy = kLanes == 16;
// `outer` makes a tile of kTall rows and kWide columns.
constexpr int kTall = kRoomy ? 8 : 6, kWide = 2 * kLanes, kLine = 64;

// Adding it rounds a float to an integer, with ties to even, and leaves that in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }

template <class To>
INLINE To bits_at(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

INLINE Floats all(float value) { return value - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }
INLINE Floats load(const float* from) { return bits_at<Floats>(from); }

#if defined(X86) && defined(__AVX512F__)
INLINE Floats load(const BFloat16* from) { return Floats(Ints(_mm512_cvtepu16_epi32(bits_at<__m256i>(from))) << 16); }
INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(bits_at<__m256i>(from)); }
INLINE Floats load(const int8_t* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bits_at<__m128i>(from))); }
#elif defined(X86)
INLINE Floats load(const BFloat16* from) { return Floats(Ints(_mm256_cvtepu16_epi32(bits_at<__m128i>(from))) << 16); }
INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(bits_at<__m128i>(from)); }
INLINE Floats load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
#else
template <class To, class Narrow>
INLINE To widened(const void* from) {
  typedef Narrow Narrows __attribute__((vector_size(sizeof(Narrow) * kLanes)));
  return __builtin_convertvector(bits_at<Narrows>(from), To);
}
INLINE Floats load(const BFloat16* from) { return Floats(widened<Ints, uint16_t>(from) << 16); }
#if defined(__aarch64__) && !defined(PORTABLE_LANES)
INLINE Floats load(const Float16* from) { return Floats(vcvt_f32_f16(bits_at<float16x4_t>(from))); }
#else
// By its bits, as many compilers have no such type.
INLINE Floats load(const Float16* from) {
  Ints bits = widened<Ints, uint16_t>(from), size = bits & 0x7fff, moved = size << 13;
  Floats normal = size < 0x7c00 ? Floats(moved + (112 << 23)) : Floats(moved | 0x7f800000);
  return Floats(Ints(size < 0x400 ? __builtin_convertvector(size, Floats) * 0x1p-24f : normal) | (bits >> 15) << 31);
}
#endif
INLINE Floats load(const int8_t* from) { return widened<Floats, int8_t>(from); }
#endif

// Its bits are moved into a float16, where a subnormal stays one and the exponent's bias is 8 more. A float32 would
// not do, as XLA flushes those subnormals. The code for NaN gives 480.
INLINE Floats load(const Float8* from) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
#if defined(X86) && defined(__AVX512F__)
  Shorts signed_bits = Shorts(_mm256_cvtepi8_epi16(bits_at<__m128i>(from)));
#elif defined(X86)
  Shorts signed_bits = Shorts(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)));
#else
  Shorts signed_bits = widened<Shorts, int8_t>(from);
#endif
  Shorts halves = signed_bits << 7 & int16_t(0xbf80);
  return load(reinterpret_cast<const Float16*>(&halves)) * 256.f;
}

// a * b + c, rounded in the same way wherever it stands. A compiler fuses the two only where it thinks that pays.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86) && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(X86)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(PORTABLE_LANES)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Or the compiler would read it from memory again at each use.
template <class Vector>
INLINE Vector in_register(Vector values) {
#ifdef X86
  asm("" : "+v"(values));
#endif
  return values;
}

typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

// The lowest byte of each lane. On x86, a compiler would take them out one at a time.
INLINE LaneBytes low_bytes(Ints values) {
#if defined(X86) && defined(__AVX512F__)
  return LaneBytes(_mm512_cvtepi32_epi8(__m512i(values)));
#elif defined(X86)
  __m256i halves = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
  __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return bits_at<LaneBytes>(&joined);
#else
  return __builtin_convertvector(values, LaneBytes);
#endif
}

// The first `count` lanes, and zeros. It reads nothing past them.
template <class T>
__attribute__((noinline)) Floats load_first(const T* from, Index count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

__attribute__((noinline)) inline void store_first(float* to, Floats values, Index count) {
  std::memcpy(to, &values, count * sizeof(float));
}

// `to` needs room for a whole last vector.
template <class T>
INLINE void widen(float* to, const T* from, Index count) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
  if (at < count) store(to + at, load_first(from + at, count - at));
}

template <class Combine>
INLINE Four folded(Floats values, Combine combine) {
  union {
    Floats whole;
    Four parts[kLanes / 4];
  } split = {values};
  Four four = split.parts[0];
  UNROLLED for (int part = 1; part < kLanes / 4; part++) four = combine(four, split.parts[part]);
  return four;
}

inline constexpr auto plus = [](auto a, auto b) { return a + b; };

template <class Combine>
INLINE float across(Floats values, Combine combine) {
  Four four = folded(values, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}
INLINE float sum_of(Floats values) { return across(values, plus); }
INLINE float max_of(Floats values) {
  return across(values, [](auto a, auto b) { return a > b ? a : b; });
}

// `sum_of` each of four vectors.
INLINE Four sums_of(const Floats* values) {
  Four a = folded(values[0], plus), b = folded(values[1], plus), c = folded(values[2], plus),
       d = folded(values[3], plus);
  Four ab = Four{a[0], a[1], b[0], b[1]} + Four{a[2], a[3], b[2], b[3]};
  Four cd = Four{c[0], c[1], d[0], d[1]} + Four{c[2], c[3], d[2], d[3]};
  return Four{ab[0], ab[2], cd[0], cd[2]} + Four{ab[1], ab[3], cd[1], cd[3]};
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series to r^7 is within 1e-8. NaN stays NaN.
INLINE Floats exp_of(Floats x) {
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder, r = x - n * kLog2High - n * kLog2Low;
  Floats series = all(1.f / 5040);
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Floats{} : series * Floats((Ints(shifted) + 127) << 23);
}

// tanh(x), as (1 - e) / (1 + e) with e = e^(-2|x|). That cancels near 0, so below 1/4 it is Taylor's series to x^9,
// whose relative error there is within 1e-8. NaN stays NaN.
INLINE Floats tanh_of(Floats x) {
  Floats size = x < 0.f ? -x : x, e = exp_of(size * -2.f), far = (1.f - e) / (1.f + e);
  Floats square = x * x, series = all(62.f / 2835);
  UNROLLED for (float term : {-17.f / 315, 2.f / 15, -1.f / 3}) series = series * square + term;
  return size < .25f ? x * square * series + x : x < 0.f ? -far : far;
}

// Rows of zeros at the end of `x` are padding. Gives them products of zero, and returns the number of rows before them.
inline Index skip_padding(const float* x, float* out, Index rows, Index inputs, Index outputs) {
  Index live = rows;
  while (live && std::all_of(x + (live - 1) * inputs, x + live * inputs, [](float value) { return !value; })) live--;
  std::fill(out + live * outputs, out + rows * outputs, 0.f);
  return live;
}

// Calls `run(size, first)` for parts of `count` rows, where `size` is a constant of at most kMost.
template <int kMost, class Run>
INLINE void in_parts(Index count, Run run, Index first = 0) {
  for (; first + kMost <= count; first += kMost) run(std::integral_constant<int, kMost>(), first);
  if constexpr (kMost > 1) {
    if (first < count) in_parts<kMost - 1>(count, run, first);
  }
}

// For few rows: dots[i * kColumns + j] = row i of `a` times b[j]. `each(k)` is called as the loop passes k.
template <int kRows, int kColumns, class T, class Each>
INLINE void inner(float* dots, const float* a, const T* const* b, Index depth, Each each) {
  Floats sums[divide_up(kRows * kColumns, 4) * 4] = {};
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    each(k);
    Floats right[kColumns], left[kRows];
    // Only the shorter side stays in registers.
    if constexpr (kRows > kColumns) {
      UNROLLED for (int j = 0; j < kColumns; j++) right[j] = in_register(load(b[j] + k));
      UNROLLED for (int i = 0; i < kRows; i++) {
        left[i] = in_register(load(a + i * depth + k));
        UNROLLED for (int j = 0; j < kColumns; j++) sums[i * kColumns + j] += left[i] * right[j];
      }
    } else {
      UNROLLED for (int i = 0; i < kRows; i++) left[i] = in_register(load(a + i * depth + k));
      UNROLLED for (int j = 0; j < kColumns; j++) {
        right[j] = in_register(load(b[j] + k));
        UNROLLED for (int i = 0; i < kRows; i++) sums[i * kColumns + j] += left[i] * right[j];
      }
    }
  }
  UNROLLED for (int n = 0; n < kRows * kColumns; n += 4) {
    Four four = sums_of(sums + n);
    std::memcpy(dots + n, &four, sizeof(float) * std::min(4, kRows * kColumns - n));
  }
  for (int n = 0; k < depth && n < kRows * kColumns; n++) {
    dots[n] += sum_of(load_first(a + n / kColumns * depth + k, depth - k) * load_first(b[n % kColumns] + k, depth - k));
  }
}

// For many: sums[i] += a[i][k] * (row k of `b`), for each k in order.
template <int kRows, int kVectors>
INLINE void outer(Floats (&sums)[kRows][kVectors], const float* a, Index a_stride, Index a_step, const float* b,
                  Index depth) {
  auto add = [&]() __attribute__((always_inline)) {
    Floats right[kVectors];
    UNROLLED for (int j = 0; j < kVectors; j++) right[j] = in_register(load(b + j * kLanes));
    UNROLLED for (int i = 0; i < kRows; i++) {
      UNROLLED for (int j = 0; j < kVectors; j++) sums[i][j] += a[i * a_stride] * right[j];
    }
    a += a_step, b += kVectors * kLanes;
  };
  for (; depth >= 2; depth -= 2) add(), add();
  if (depth) add();
}
