// The paged KV cache, as `attention/layout.py` and `attention/quantized.py` define it: the write, and the read of a
// block of keys into float32. Every index that comes from the batch is clamped or dropped, as XLA would do.
#pragma once

#include "transpose.h"

namespace paged {

// The keys in a block. It is read as squares, each of as many channels.
constexpr int kKeys = 64;

template <class T>
constexpr bool kScaled = sizeof(T) == 1;

// One call's arguments. `k` and `v` have the pages' type, or are float32 if that has 8 bits.
struct Call {
  const float *q, *kept_q, *sinks;
  const char *k, *v;
  char* pages;
  const int32_t *starts, *lens, *contexts, *tables, *first_keys, *first_writes;
  float* out;
  Index tokens, heads, kv_heads, dim, pool, page_rows, requests, width, element, page_offset, window, keep, page_size;
  float scale, soft_cap;  // A soft cap of 0 is none.

  Index group() const { return heads / kv_heads; }
  Index slot_bytes() const { return 2 * dim * element; }

  bool valid(Index r) const {
    return lens[r] > 0 && starts[r] >= 0 && Index{starts[r]} + lens[r] <= tokens && contexts[r] >= lens[r];
  }

  // The page that entry `n` of a table names.
  Index page(Index r, Index n) const { return tables[r * width + std::min(n, width - 1)] + page_offset; }

  // The first key past the kept ones that the query at `position` sees.
  Index window_start(Index r, Index position) const {
    return std::max({keep, position - (window - 1), Index{first_keys[r]}});
  }
};

// Some keys that follow each other in one page. Byte `b` of a key's scales lies `b * page_size` after its first.
struct Run {
  char *slots, *scales;
  Index count;

  Run() = default;

  // It starts at `offset` in a page, and holds at most `most` keys.
  Run(const Call& c, Index page, Index head, Index offset, Index most) : count(std::min(most, c.page_size - offset)) {
    char* first = c.pages + (std::clamp<Index>(page, 0, c.pool - 1) * c.kv_heads + head) * c.page_rows * c.slot_bytes();
    slots = first + offset * c.slot_bytes(), scales = first + c.page_size * c.slot_bytes() + offset;
  }
};

// The codes nearest to `y`, with ties to even, each in its lane's lowest byte.
INLINE Ints codes_of(Floats y, int8_t) { return Ints(y + kRounder); }
INLINE Ints codes_of(Floats y, Float8) {
  Ints size = Ints(y) & 0x7fffffff;
  Ints normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
  Ints subnormal = Ints(Floats(size) * 512.f + kRounder);
  return (Floats(size) < 0x1p-6f ? subnormal : normal) | (Ints(y) >> 24 & 0x80);
}

// Writes the codes of one token's K or V, and returns their scale.
template <class T>
float quantise(char* to, const float* from, Index dim) {
  constexpr float kLargest = std::is_same_v<T, Float8> ? 448 : 127;
  auto at = [=](Index d) { return d + kLanes <= dim ? load(from + d) : load_first(from + d, dim - d); };
  // Sizes are compared by their bits, by which NaN is the largest. It then counts as infinity.
  Ints sizes = {};
  for (Index d = 0; d < dim; d += kLanes) {
    Ints size = Ints(at(d)) & 0x7fffffff;
    sizes = size > sizes ? size : sizes;
  }
  int32_t largest = 0;
  UNROLLED for (int lane = 0; lane < kLanes; lane++) largest = std::max<int32_t>(largest, sizes[lane]);
  largest = std::min(largest, 0x7f800000);
  float scale = std::max(bits_at<float>(&largest) * (1 / kLargest), 0x1p-100f), inverse = 1 / scale;
  for (Index d = 0; d < dim; d += kLanes) {
    Floats y = at(d) * inverse;
    y = y > kLargest ? all(kLargest) : y < -kLargest ? all(-kLargest) : y == y ? y : Floats{};
    LaneBytes codes = low_bytes(codes_of(y, T{}));
    d + kLanes <= dim ? std::memcpy(to + d, &codes, kLanes) : std::memcpy(to + d, &codes, dim - d);
  }
  return scale;
}

template <class T>
void write(const Call& c, Index r) {
  Index first = c.contexts[r] - c.lens[r];
  for (Index position = std::max<Index>(first, c.first_writes[r]); position < c.contexts[r]; position++) {
    Index page = c.page(r, position / c.page_size), offset = position % c.page_size;
    for (Index head = 0; head < c.kv_heads && page >= 0 && page < c.pool; head++) {
      Run to(c, page, head, offset, 1);
      Index from = ((c.starts[r] + position - first) * c.kv_heads + head) * c.dim;
      for (int side = 0; side < 2; side++) {
        const char* source = side ? c.v : c.k;
        if constexpr (kScaled<T>) {
          float scale = quantise<T>(to.slots + side * c.dim, reinterpret_cast<const float*>(source) + from, c.dim);
          for (int b = 0; b < 4; b++) to.scales[(4 * side + b) * c.page_size] = bits_at<uint32_t>(&scale) >> 8 * b;
        } else {
          std::memcpy(to.slots + side * c.dim * sizeof(T), source + from * sizeof(T), c.dim * sizeof(T));
        }
      }
    }
  }
}

// Where `count` keys of one head lie, from `key` on.
struct Block {
  Run runs[kKeys], *end = runs;
  Index count;

  Block(const Call& c, Index r, Index head, Index key, Index count) : count(count) {
    for (Index j = 0, n = key / c.page_size, offset = key % c.page_size; j < count; j += end++->count, offset = 0) {
      *end = Run(c, c.page(r, n++), head, offset, count - j);
    }
  }
};

// Fetches a block a little at each call, so that memory works on the next block while the processor works on this one.
class Prefetch {
 public:
  Prefetch(const Call& c, const Block& block, Index calls)
      : run(block.runs), end(block.end), bytes(c.slot_bytes()),
        pace(divide_up(block.count * bytes, calls * kLine) * kLine) {
    for (const Run* scaled = run; c.element == 1 && scaled < end; scaled++) {
      for (Index at = 0; at < 8 * c.page_size; at += kLine) __builtin_prefetch(scaled->scales + at, 0, kSecondLevel);
    }
  }

  INLINE void operator()() {
    if (run == end) return;
    Index at = done, size = run->count * bytes;
    for (Index last = std::min(at + pace, size); at < last; at += kLine) {
      __builtin_prefetch(run->slots + at, 0, kSecondLevel);
    }
    run += at >= size, done = at >= size ? 0 : at;
  }

 private:
  static constexpr int kSecondLevel = 2;
  const Run *run, *end;
  Index bytes, pace, done = 0;
};

// Each key of a block, and in 8 bits the scales of K and of V. The last key stands in for any past the end.
struct Slots {
  const char* at[kKeys + 2 * kLanes];
  float scales[2][kKeys + kLanes];
  Index count = 0;

  Slots(const Call& c, const Block& block) {
    for (const Run* run = block.runs; run < block.end; count += run++->count) {
      for (Index n = 0; n < run->count; n++) at[count + n] = run->slots + n * c.slot_bytes();
      for (int side = 0; side < 2 && c.element == 1; side++) {
        join(scales[side] + count, run->scales + 4 * side * c.page_size, c.page_size, run->count);
      }
    }
    std::fill_n(at + count, 2 * kLanes, at[count - 1]);
    for (float* own : scales) store(own + count, Floats{});
  }

 private:
  // Joins four planes of bytes into `count` floats.
  static void join(float* to, const char* planes, Index apart, Index count) {
    for (Index n = 0; n < count; n += kLanes) {
      Words bits = {};
      for (int b = 0; b < 4; b++) {
        auto from = reinterpret_cast<const int8_t*>(planes + b * apart + n);
        Floats bytes = n + kLanes <= count ? load(from) : load_first(from, count - n);
        bits |= (Words(__builtin_convertvector(bytes, Ints)) & 255) << 8 * b;
      }
      store(to + n, Floats(bits));
    }
  }
};

// Each reads `width` channels of a block, from element `first` of a slot on, and prefetches once in kLanes vectors.
// The square of K has a row for each channel.
template <class T>
void read_keys(float* square, const Slots& slots, Index first, Index width, Prefetch& prefetch) {
  auto at = [&](Index j, Index d) { return reinterpret_cast<const T*>(slots.at[j]) + first + d; };
  for (Index j = 0; j < slots.count; j += kLanes) {
    Floats scales = kScaled<T> ? load(slots.scales[0] + j) : all(1);
    Index d = 0;
    for (; d + kLanes <= width; d += kLanes) {
      Floats rows[kLanes];
      UNROLLED for (int i = 0; i < kLanes; i++) {
        rows[i] = load(at(j + i, d));
        if constexpr (sizeof(T) == 4) __builtin_prefetch(at(j + kLanes + i, d));
      }
      transpose(rows);
      UNROLLED for (int i = 0; i < kLanes; i++) store(square + (d + i) * kKeys + j, rows[i] * scales);
      prefetch();
    }
    for (int i = 0; d < width && i < kLanes; i++) {
      Floats rest = load_first(at(j + i, d), width - d) * scales[i];
      for (Index n = d; n < width; n++) square[n * kKeys + j + i] = rest[n - d];
    }
  }
}

// The square of V has a row for each key.
template <class T>
void read_values(float* square, const Slots& slots, Index first, Index width, Prefetch& prefetch) {
  for (Index j = 0; j < slots.count; j++, square += kKeys) {
    const T* from = reinterpret_cast<const T*>(slots.at[j]) + first;
    float scale = kScaled<T> ? slots.scales[1][j] : 1;
    if (width == kKeys) {
      UNROLLED for (int d = 0; d < kKeys; d += kLanes) store(square + d, load(from + d) * scale);
    } else {
      for (Index d = 0; d < width; d += kLanes) {
        store(square + d, (d + kLanes <= width ? load(from + d) : load_first(from + d, width - d)) * scale);
      }
    }
    if (j % divide_up(kLanes * kLanes, kKeys) == 0) prefetch();
  }
}

// All that depends on the pages' type. The rest is compiled once.
struct Format {
  void (*write)(const Call&, Index);
  decltype(&read_keys<float>) keys, values;
};

template <class T>
constexpr Format kFormat = {write<T>, read_keys<T>, read_values<T>};

}  // namespace paged
