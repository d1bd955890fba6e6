// The tiles of a matmul in floats whose tokens lie along the vectors.
//
// A panel holds some tokens of x as a run of steps, each of two vectors. A step has kDepth inputs of each token side by
// side, so that fewer tokens than kWide still fill the vectors. Each of those lanes keeps a sum of its own.
#pragma once

#include "transpose.h"

namespace panels {

struct Call {
  const float* x;
  float *panels, *out;
  Index tokens, inputs, outputs;
};

// The weight's rows for `count` outputs from `first` on, padded to kTall. The next rows are `bytes` from `next` on.
struct Rows {
  const float* values;
  Index first, count;
  const char* next;
  Index bytes;
};

// The last token stands in for any past the end.
template <int kDepth>
void pack(const Call& c, Index panel) {
  for (int half = 0; half < kWide; half += kLanes) {
    Index first = panel * kWide + half;
    float* to = c.panels + panel * kWide * c.inputs + half;
    for (Index k = 0; k < c.inputs; k += kLanes) {
      Floats square[kLanes];
      auto row = [&](int n) { return c.x + std::min((first + n) / kDepth, c.tokens - 1) * c.inputs + k; };
      if (k + kLanes <= c.inputs) {
        UNROLLED for (int n = 0; n < kLanes; n += kDepth) square[n] = load(row(n));
      } else {
        for (int n = 0; n < kLanes; n += kDepth) square[n] = load_first(row(n), c.inputs - k);
      }
      transpose<kDepth>(square);
      for (Index n = 0; n < std::min<Index>(kLanes, c.inputs - k); n += kDepth) {
        store(to + (k + n) / kDepth * kWide, square[n]);
      }
    }
  }
}

// A vector of the same kDepth floats, again and again.
template <int kDepth>
INLINE Floats repeated(const float* from) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  if constexpr (kDepth == 1) return all(*from);
  if constexpr (kDepth == 2) return Floats(Pairs{} + bits_at<uint64_t>(from));
#if defined(X86) && defined(__AVX512F__)
  return _mm512_broadcast_f32x4(bits_at<__m128>(from));
#else
  Floats values;
  UNROLLED for (int lane = 0; lane < kLanes; lane++) values[lane] = from[lane % kDepth];
  return values;
#endif
}

// A tile's sums for each vector of a step, with kTall rounded up so that they make whole squares.
constexpr int kRoom = 8;
using Sums = Floats[2 * kRoom];

template <int kDepth>
INLINE void write(const Call& c, const Rows& rows, Index panel, Sums& sums) {
  constexpr int kInVector = kLanes / kDepth;
  float tile[kInVector][2 * kRoom];
  UNROLLED for (int first = 0; first < 2 * kRoom; first += kLanes) {
    transpose(sums + first);
    UNROLLED for (int token = 0; token < kInVector; token++) {
      Floats total = sums[first + token * kDepth];
      UNROLLED for (int d = 1; d < kDepth; d++) total += sums[first + token * kDepth + d];
      store(tile[token] + first, total);
    }
  }
  Index first = panel * 2 * kInVector, count = std::min<Index>(2 * kInVector, c.tokens - first), outputs = c.outputs;
  float* to = c.out + first * outputs + rows.first;
  for (size_t n = 0; n < count; n++, to += outputs) {
    const float* from = tile[n % kInVector] + n / kInVector * kRoom;
    if (rows.count == kTall) {
      std::memcpy(to, from, kTall * sizeof(float));
    } else {
      std::copy_n(from, rows.count, to);
    }
  }
}

// The products of some rows with the panels from `panel` to `end`. The next rows are fetched meanwhile.
template <int kDepth>
void multiply(const Call& c, Rows rows, Index panel, Index end) {
  // With fewer tokens the rows are used up sooner, and a core reads sooner in several streams than in one.
  constexpr int kStreams = 2 * kDepth, kPause = 4, kSecondLevel = 2;
  Index inputs = c.inputs, apart = rows.bytes / kStreams;
  Index pace = divide_up(apart, std::max<Index>((end - panel) * (inputs / kDepth / kPause), 1));
  for (const char* next = rows.next; panel < end; panel++) {
    Sums sums = {};
    const float *a = rows.values, *b = c.panels + panel * kWide * inputs;
    auto step = [&]() __attribute__((always_inline)) {
      Floats right[2] = {in_register(load(b)), in_register(load(b + kLanes))};
      UNROLLED for (int i = 0; i < kTall; i++) {
        Floats left = in_register(repeated<kDepth>(a + i * inputs));
        UNROLLED for (int j = 0; j < 2; j++) sums[j * kRoom + i] = multiply_add(left, right[j], sums[j * kRoom + i]);
      }
      a += kDepth, b += kWide;
    };
    Index steps = inputs / kDepth;
    for (; steps >= kPause; steps -= kPause, next += pace) {
      UNROLLED for (int n = 0; n < kStreams; n++) __builtin_prefetch(next + n * apart, 0, kSecondLevel);
      UNROLLED for (int n = 0; n < kPause; n++) step();
    }
    for (; steps; steps--) step();
    write<kDepth>(c, rows, panel, sums);
  }
}

// All that depends on the depth. A panel holds so many `tokens`.
struct Form {
  Index tokens;
  decltype(&panels::pack<1>) pack;
  decltype(&panels::multiply<1>) multiply;
};

template <int kDepth>
constexpr Form kForm = {kWide / kDepth, pack<kDepth>, multiply<kDepth>};

// The deepest form of which one panel holds all the tokens.
inline const Form& form_for(Index tokens, Index inputs) {
  if constexpr (kRoomy) {
    if (tokens <= kWide / 4 && inputs % 4 == 0) return kForm<4>;
  }
  return tokens <= kWide / 2 && inputs % 2 == 0 ? kForm<2> : kForm<1>;
}

}  // namespace panels
