// Paged attention with an online softmax, as `attention/layout.py` defines it. Pages are read where they lie.
//
// A task is one K/V head of a decode, or of a tile of a longer span. Its result depends on no other task.
// Every index that comes from the batch is clamped or dropped, as XLA would do.
#pragma once

#include <vector>

#include "threads.h"

struct Paged {
  const float *q, *kept_q, *sinks;
  const char *k, *v;
  char* pages;
  const int32_t *starts, *lens, *contexts, *tables, *first_keys, *first_writes;
  float* out;
  Index tokens, heads, kv_heads, dim, pool, page_size, requests, width, element, page_offset, window, keep;
  float scale;

  Index group() const { return heads / kv_heads; }

  bool valid(Index r) const {
    return lens[r] > 0 && starts[r] >= 0 && Index{starts[r]} + lens[r] <= tokens && contexts[r] >= lens[r];
  }

  Index page(Index r, Index position) const {
    return tables[r * width + std::min(position / page_size, width - 1)] + page_offset;
  }

  char* slot(Index r, Index head, Index position) const {
    Index row =
        (std::clamp<Index>(page(r, position), 0, pool - 1) * kv_heads + head) * page_size + position % page_size;
    return pages + row * 2 * dim * element;
  }

  // The first key past the kept ones that the query at `position` sees.
  Index window_start(Index r, Index position) const {
    return std::max({keep, position - (window - 1), Index{first_keys[r]}});
  }

  void write(Index r) const {
    Index bytes = dim * element, first = contexts[r] - lens[r];
    for (Index position = std::max<Index>(first, first_writes[r]); position < contexts[r]; position++) {
      for (Index head = 0; head < kv_heads && page(r, position) >= 0 && page(r, position) < pool; head++) {
        Index from = ((starts[r] + position - first) * kv_heads + head) * bytes;
        std::memcpy(slot(r, head, position), k + from, bytes);
        std::memcpy(slot(r, head, position) + bytes, v + from, bytes);
      }
    }
  }
};

constexpr float kLowest = -1e30f, kHidden = -__builtin_inff();

// One query, whose heads are few: channels lie along the vectors, and memory sets the pace.
template <class T>
class Decode {
 public:
  Decode(const Paged& call, Index r, Index head) : c(call), r(r), head(head), rows(c.group()) {
    stride = divide_up(c.dim, kWide) * kWide;
    weighted = scratch(rows * (stride + kKeys + 2));
    scores = weighted + rows * stride, peaks = scores + rows * kKeys, totals = peaks + rows;
    std::fill_n(weighted, rows * stride, 0.f);
    for (Index i = 0; i < rows; i++) {
      peaks[i] = std::max(c.sinks[head * rows + i], kLowest);
      totals[i] = peaks[i] > kLowest;
    }
  }

  void run() {
    Index at = (c.starts[r] * c.heads + head * rows) * c.dim, end = c.contexts[r];
    walk(c.kept_q + at, 0, std::min(c.keep, end));
    walk(c.q + at, c.window_start(r, end - 1), end);
    for (Index i = 0; i < rows; i++) {
      for (Index d = 0; d < c.dim; d++) c.out[at + i * c.dim + d] = weighted[i * stride + d] / totals[i];
    }
  }

 private:
  static constexpr int kKeys = 64, kColumns = 4, kMostRows = 3;

  // The slots of up to kKeys keys. The last stands in for any past the end.
  void find(const T** slots, Index key, Index end) const {
    for (Index j = 0, run; j < kKeys; j += run) {
      Index at = std::min(key + j, end - 1);
      const T* first = reinterpret_cast<const T*>(c.slot(r, head, at));
      run = std::min(kKeys - j, key + j < end ? c.page_size - at % c.page_size : kKeys);
      for (Index n = 0; n < run; n++) slots[j + n] = first + std::min(n, end - 1 - at) * 2 * c.dim;
    }
  }

  void walk(const float* q, Index key, Index end) {
    const T *slots[kKeys], *next[kKeys];
    if (key < end) find(next, key, end);
    for (; key < end; key += kKeys) {
      std::copy_n(next, kKeys, slots);
      find(next, key + kKeys, end);
      Index count = std::min<Index>(kKeys, end - key), apart = divide_up(count, kColumns);
      for (Index first = 0; first < apart; first++) {
        const T* keys[kColumns];  // Far apart, as memory gives several streams sooner than one.
        UNROLLED for (int j = 0; j < kColumns; j++) keys[j] = slots[first + j * apart];
        in_parts<kMostRows>(rows, [&](auto size, Index i) {
          float dots[size * kColumns];
          inner<size, kColumns>(dots, q + i * c.dim, keys, c.dim, [&](Index k) {
            UNROLLED for (int j = 0; j < kColumns; j++) __builtin_prefetch(keys[j] + c.dim + k);  // Their values.
          });
          UNROLLED for (int n = 0; n < size * kColumns; n++) {
            scores[(i + n / kColumns) * kKeys + first + n % kColumns * apart] = dots[n];
          }
        });
      }
      for (Index i = 0; i < rows; i++) weigh(i, count);
      add_values(slots, next, count);
    }
  }

  // Turns a head's scores into weights, and brings its sums under the new peak.
  void weigh(Index i, Index count) {
    float* own = scores + i * kKeys;
    Floats highest = all(peaks[i]), total = {};
    for (Index j = count; j % kLanes; j++) own[j] = own[0];
    for (Index j = 0; j < count; j += kLanes) highest = larger(load(own + j) * c.scale, highest);
    if (float peak = max_of(highest); peak > peaks[i]) {
      Floats decay = exp_of(all(peaks[i] - peak));
      for (float* sums = weighted + i * stride; sums < weighted + (i + 1) * stride; sums += kLanes)
        store(sums, load(sums) * decay);
      peaks[i] = peak, totals[i] *= decay[0];
    }
    for (Index j = 0; j < count; j += kLanes) store(own + j, exp_of(load(own + j) * c.scale - peaks[i]));
    for (Index j = count; j % kLanes; j++) own[j] = 0;
    for (Index j = 0; j < count; j += kLanes) total += load(own + j);
    totals[i] += sum_of(total);
  }

  template <int kRows, int kVectors>
  INLINE void add_channels(const T* const* slots, const T* const* next, Index count, Index first, Index d) {
    Floats sums[kRows][kVectors];
    auto place = [&](int n) { return weighted + (first + n / kVectors) * stride + d + n % kVectors * kLanes; };
    UNROLLED for (int n = 0; n < kRows * kVectors; n++) sums[n / kVectors][n % kVectors] = load(place(n));
    for (Index j = 0; j < count; j++) {
      // The start of each of the next streams, from which the processor goes on by itself.
      const char* stream = reinterpret_cast<const char*>(next[j % kColumns * (kKeys / kColumns)]);
      __builtin_prefetch(stream + (d / (kVectors * kLanes) * kKeys + j) / kColumns * kLine);
      Floats shares[kRows];
      UNROLLED for (int i = 0; i < kRows; i++) shares[i] = in_register(all(scores[(first + i) * kKeys + j]));
      UNROLLED for (int v = 0; v < kVectors; v++) {
        Floats value = in_register(load(slots[j] + c.dim + d + v * kLanes));
        UNROLLED for (int i = 0; i < kRows; i++) sums[i][v] += shares[i] * value;
      }
    }
    UNROLLED for (int n = 0; n < kRows * kVectors; n++) store(place(n), sums[n / kVectors][n % kVectors]);
  }

  void add_values(const T* const* slots, const T* const* next, Index count) {
    Index d = 0;
    for (; d + 4 * kLanes <= c.dim; d += 4 * kLanes) {
      in_parts<kMostRows>(rows, [&](auto size, Index first) { add_channels<size, 4>(slots, next, count, first, d); });
    }
    for (; d < c.dim; d += kLanes) {
      for (Index j = 0; j < count; j++) {
        const T* from = slots[j] + c.dim + d;
        Floats value = d + kLanes <= c.dim ? load(from) : load_first(from, c.dim - d);
        for (Index i = 0; i < rows; i++) {
          float* to = weighted + i * stride + d;
          store(to, load(to) + scores[i * kKeys + j] * value);
        }
      }
    }
  }

  const Paged& c;
  Index r, head, rows, stride;
  float *weighted, *scores, *peaks, *totals;
};

// Some queries of a span. Their heads lie along the vectors, kWide to a panel, so the softmax never crosses lanes.
class Tile {
 public:
  // Widens `count` values of the pages' type.
  using Widen = void (*)(float* to, const char* from, Index count);
  static constexpr Index kRows = 192;

  Tile(const Paged& call, Index r, Index head, Index offset, Index queries, Widen widen)
      : c(call), r(r), head(head), offset(offset), rows(queries * c.group()), widen(widen) {
    count = divide_up(rows, kWide), channels = divide_up(c.dim, kTall) * kTall;
    float* room =
        scratch(count * (sizeof(Panel) / 4 + 2 * channels * kWide) + kKeys * (kWide + 2 * c.dim) + kLanes + kTall);
    panels = reinterpret_cast<Panel*>(room), q = reinterpret_cast<float*>(panels + count);
    weighted = q + count * channels * kWide, scores = weighted + count * channels * kWide,
    slots = scores + kKeys * kWide;
    std::fill_n(weighted, count * channels * kWide, 0.f);
  }

  void run() {
    for (Index row = 0; row < count * kWide; row++) {
      float peak = std::max(c.sinks[head * c.group() + row % c.group()], kLowest);
      panels[row / kWide].peak[row % kWide] = peak, panels[row / kWide].total[row % kWide] = peak > kLowest;
    }
    if (c.keep) walk(c.kept_q, true);
    walk(c.q, false);
    for (Index row = 0; row < rows; row++) {
      float *from = weighted + row / kWide * channels * kWide + row % kWide, *to = c.out + place(row);
      float share = 1 / panels[row / kWide].total[row % kWide];
      for (Index d = 0; d < c.dim; d++) to[d] = from[d * kWide] * share;
    }
  }

 private:
  static constexpr int kKeys = 8 * kTall;

  // Each row sees the keys from `start` to `end`. Both rise along a tile.
  struct Panel {
    float peak[kWide], total[kWide];
    int32_t start[kWide], end[kWide];
  };

  Index place(Index row) const {
    return ((c.starts[r] + offset + row / c.group()) * c.heads + head * c.group() + row % c.group()) * c.dim;
  }

  void walk(const float* queries, bool kept) {
    for (Index padded = 0; padded < count * kWide; padded++) {
      Index row = std::min(padded, rows - 1), position = c.contexts[r] - c.lens[r] + offset + row / c.group();
      panels[padded / kWide].start[padded % kWide] = kept ? 0 : c.window_start(r, position);
      panels[padded / kWide].end[padded % kWide] = kept ? std::min(position + 1, c.keep) : position + 1;
      const float* from = queries + place(row);
      float* to = q + padded / kWide * channels * kWide + padded % kWide;
      for (Index d = 0; d < c.dim; d++) to[d * kWide] = from[d] * c.scale;
    }
    for (Index key = panels[0].start[0], end = panels[count - 1].end[kWide - 1]; key < end; key += kKeys) {
      Index keys = std::min<Index>(kKeys, end - key);
      for (Index j = 0, run; j < keys; j += run) {
        run = std::min(keys - j, c.page_size - (key + j) % c.page_size);
        widen(slots + j * 2 * c.dim, c.slot(r, head, key + j), run * 2 * c.dim);
      }
      for (Index n = 0; n < count; n++) {
        Index seen = std::min<Index>(keys, panels[n].end[kWide - 1] - key);
        if (seen > 0 && key + seen > panels[n].start[0]) visit(n, key, seen);
      }
    }
  }

  // Rows of `slots` past `keys`, and channels past a value's last, hold anything. What comes of them is never read.
  void visit(Index n, Index key, Index keys) {
    Panel& panel = panels[n];
    for (Index j = 0; j < keys; j += kTall) {
      Floats sums[kTall][2] = {};
      outer(sums, slots + j * 2 * c.dim, 2 * c.dim, 1, q + n * channels * kWide, c.dim, [] {});
      UNROLLED for (int i = 0; i < 2 * kTall; i++) store(scores + j * kWide + i * kLanes, sums[i / 2][i % 2]);
    }
    Floats decays[2];
    for (int lane : {0, kLanes}) {
      Floats before = load(panel.peak + lane), peak = before, total = {};
      Ints start = bits_at<Ints>(panel.start + lane), end = bits_at<Ints>(panel.end + lane);
      for (Index j = 0; j < keys; j++) {
        int32_t position = key + j;
        Floats score = (start <= position) & (end > position) ? load(scores + j * kWide + lane) : all(kHidden);
        store(scores + j * kWide + lane, score), peak = larger(score, peak);
      }
      for (float* own = scores + lane; own < scores + keys * kWide; own += kWide) {
        Floats weights = exp_of(load(own) - peak);
        store(own, weights), total += weights;
      }
      Floats decay = decays[lane / kLanes] = exp_of(before - peak);
      store(panel.peak + lane, peak), store(panel.total + lane, load(panel.total + lane) * decay + total);
    }
    for (Index d = 0; d < c.dim; d += kTall) {
      Floats sums[kTall][2];
      float* own = weighted + (n * channels + d) * kWide;
      UNROLLED for (int i = 0; i < 2 * kTall; i++) sums[i / 2][i % 2] = load(own + i * kLanes) * decays[i % 2];
      outer(sums, slots + c.dim + d, 1, 2 * c.dim, scores, keys, [] {});
      UNROLLED for (int i = 0; i < 2 * kTall; i++) store(own + i * kLanes, sums[i / 2][i % 2]);
    }
  }

  const Paged& c;
  Index r, head, offset, rows, count, channels;
  Widen widen;
  Panel* panels;
  float *q, *weighted, *scores, *slots;
};

// Every write comes before any read, so a row may read what another writes.
template <class T>
void attend(const Paged& c) {
  struct Span {
    Index r, offset, queries;
  };
  std::vector<Span> spans;
  Index work = 0, most = std::max<Index>(Tile::kRows / c.group(), 1);
  for (Index r = 0; r < c.requests; r++) {
    if (!c.valid(r)) continue;
    c.write(r);
    // The longest first, so that the threads end together.
    for (Index offset = (c.lens[r] - 1) / most * most; offset >= 0; offset -= most) {
      spans.push_back({r, offset, std::min(most, c.lens[r] - offset)});
    }
    work += 4 * c.lens[r] * std::min<Index>(c.contexts[r], c.window + c.keep) * c.heads * c.dim;
  }
  std::fill_n(c.out, c.tokens * c.heads * c.dim, 0.f);
  Team::get().run(spans.size() * c.kv_heads, work, [&](Index task) {
    auto [r, offset, queries] = spans[task / c.kv_heads];
    auto widen_slots = [](float* to, const char* from, Index count) {
      widen(to, reinterpret_cast<const T*>(from), count);
    };
    c.lens[r] == 1 ? Decode<T>(c, r, task % c.kv_heads).run()
                   : Tile(c, r, task % c.kv_heads, offset, queries, widen_slots).run();
  });
}
