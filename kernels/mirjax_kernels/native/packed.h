// Bidirectional attention within packed segments, as `attention/packed.py` defines it, in float32.
//
// A task is one head of a tile of one segment's queries. It reads nothing outside that segment.
#pragma once

#include <vector>

#include "threads.h"

namespace packed {

struct Call {
  const float *qkv, *bias;  // [tokens, 3, heads, dim] and [heads, distances]. With no distances there is no bias.
  const int32_t *starts, *lens;
  float* out;
  Index tokens, heads, dim, segments, distances;
  float scale;

  const float* at(Index token, Index part, Index head) const { return qkv + ((token * 3 + part) * heads + head) * dim; }
};

// Its queries lie along the vectors, kWide to a panel, so the softmax never crosses lanes.
class Tile {
 public:
  static constexpr Index kRows = 128;

  Tile(const Call& call, Index segment, Index offset, Index head)
      : c(call), first(c.starts[segment]), length(c.lens[segment]), offset(offset), head(head) {
    rows = std::min(kRows, length - offset), padded = divide_up(rows, kWide) * kWide;
    channels = divide_up(c.dim, kTall) * kTall;
    q = scratch(padded * (2 * channels + 3) + kKeys * (kWide + 2 * c.dim) + kLanes + kTall + length);
    weighted = q + padded * channels, totals = weighted + padded * channels, peaks = totals + padded;
    scores = peaks + padded, slots = scores + kKeys * kWide, bias = slots + kKeys * 2 * c.dim + kLanes + kTall;
  }

  void run() {
    prepare();
    for (Index key = 0; key < length; key += kKeys) {
      Index keys = std::min<Index>(kKeys, length - key);
      for (Index n = 0; n < 2 * keys; n++) widen(slots + n * c.dim, c.at(first + key + n / 2, 1 + n % 2, head), c.dim);
      for (Index row = 0; row < padded; row += kWide) visit(row, key, keys);
    }
    for (Index row = 0; row < rows; row++) {
      float *from = weighted + lane_of(row), *to = c.out + ((first + offset + row) * c.heads + head) * c.dim;
      float share = 1 / totals[row];
      for (Index d = 0; d < c.dim; d++) to[d] = from[d * kWide] * share;
    }
  }

 private:
  static constexpr int kKeys = 8 * kTall;

  // Where a row's first channel lies in `q` and in `weighted`.
  Index lane_of(Index row) const { return row / kWide * kWide * channels + row % kWide; }

  void prepare() {
    for (Index row = 0; row < padded; row++) {
      const float* from = c.at(first + offset + std::min(row, rows - 1), 0, head);
      float* to = q + lane_of(row);
      for (Index d = 0; d < c.dim; d++) to[d * kWide] = from[d] * c.scale;
    }
    std::fill(weighted, peaks, 0.f);
    std::fill_n(peaks, padded, -1e30f);
    if (!c.distances) return;
    // The bias of a row and a key is entry `row - key + length - 1`, so those of a panel's rows are adjacent.
    for (Index n = 0, reach = c.distances / 2; n < padded + length - 1; n++) {
      bias[n] = c.bias[head * c.distances + reach + std::clamp(length - 1 - n - offset, -reach, reach)];
    }
  }

  // Rows of `slots` past `keys`, and channels past a value's last, hold anything. What comes of them is never read.
  void visit(Index row, Index key, Index keys) {
    for (Index j = 0; j < keys; j += kTall) {
      Floats sums[kTall][2] = {};
      outer(sums, slots + j * 2 * c.dim, 2 * c.dim, 1, q + row * channels, c.dim);
      UNROLLED for (int i = 0; i < 2 * kTall; i++) store(scores + j * kWide + i * kLanes, sums[i / 2][i % 2]);
    }
    Floats decays[2] = {weigh(row, 0, key, keys), weigh(row, kLanes, key, keys)};
    for (Index d = 0; d < c.dim; d += kTall) {
      Floats sums[kTall][2];
      float* place = weighted + row * channels + d * kWide;
      UNROLLED for (int i = 0; i < 2 * kTall; i++) sums[i / 2][i % 2] = load(place + i * kLanes) * decays[i % 2];
      outer(sums, slots + c.dim + d, 1, 2 * c.dim, scores, keys);
      UNROLLED for (int i = 0; i < 2 * kTall; i++) store(place + i * kLanes, sums[i / 2][i % 2]);
    }
  }

  // Turns the scores of one vector of a panel's rows into weights. Returns the factor for their earlier sums.
  Floats weigh(Index panel_row, int lane, Index key, Index keys) {
    Index row = panel_row + lane;
    Floats before = load(peaks + row), peak = before, total = {};
    for (Index j = 0; j < keys; j++) {
      float* score = scores + j * kWide + lane;
      if (c.distances) store(score, load(score) + load(bias + row - key - j + length - 1));
      peak = larger(load(score), peak);
    }
    for (float* score = scores + lane; score < scores + keys * kWide; score += kWide) {
      Floats weights = exp_of(load(score) - peak);
      store(score, weights), total += weights;
    }
    Floats decay = exp_of(before - peak);
    store(peaks + row, peak), store(totals + row, load(totals + row) * decay + total);
    return decay;
  }

  const Call& c;
  Index first, length, offset, head, rows, padded, channels;
  float *q, *weighted, *totals, *peaks, *scores, *slots, *bias;
};

// A segment that does not lie inside the array is left out.
inline void attend(const Call& c) {
  struct Span {
    Index segment, offset;
  };
  std::vector<Span> spans;
  Index work = 0;
  for (Index segment = 0; segment < c.segments; segment++) {
    Index start = c.starts[segment], length = c.lens[segment];
    if (start < 0 || start + length > c.tokens) continue;
    for (Index offset = 0; offset < length; offset += Tile::kRows) {
      spans.push_back({segment, offset});
      work += 2 * std::min(Tile::kRows, length - offset) * length * c.heads * c.dim;
    }
  }
  std::fill_n(c.out, c.tokens * c.heads * c.dim, 0.f);
  Team::get().run(spans.size() * c.heads, work, [&](Index task) {
    auto [segment, offset] = spans[task / c.heads];
    Tile(c, segment, offset, task % c.heads).run();
  });
}

}  // namespace packed
