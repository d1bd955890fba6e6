// Paged attention with an online softmax, as `attention/layout.py` defines it.
//
// Keys come in blocks. A block is read once, and then multiplied by every query that sees it: those of a prompt, or
// those of several requests whose tables name the same pages, such as the samples of one prompt. A query's arithmetic
// is the same whichever others share its blocks, so its bits depend on no other request and on no thread.
#pragma once

#include <vector>

#include "pages.h"
#include "threads.h"

constexpr float kLowest = -1e30f, kHidden = -__builtin_inff();

namespace paged {

// Every matrix here lies in strips of kKeys columns. A product is made in tiles of up to kRows rows and kVectors
// vectors, and prefetches once in kPause steps.
constexpr int kRows = kRoomy ? 6 : 3, kVectors = 4, kPause = 8;

// out[i] = a[i][k] * b[k], summed over each k in order, and added to what it holds if `add` is set.
template <int kHeight, int kWidth>
void tile(float* out, const float* a, const float* b, Index depth, bool add, Prefetch& prefetch) {
  Floats sums[kHeight][kWidth];
  auto place = [=](int n) { return out + n / kWidth * kKeys + n % kWidth * kLanes; };
  UNROLLED for (int n = 0; n < kHeight * kWidth; n++) sums[n / kWidth][n % kWidth] = Floats{};
  if (add) {
    UNROLLED for (int n = 0; n < kHeight * kWidth; n++) sums[n / kWidth][n % kWidth] = load(place(n));
  }
  for (Index k = 0; k < depth; k++) {
    if (k % kPause == 0) prefetch();
    Floats left[kHeight];
    UNROLLED for (int i = 0; i < kHeight; i++) left[i] = all(a[i * kKeys + k]);
    UNROLLED for (int j = 0; j < kWidth; j++) {
      Floats right = in_register(load(b + k * kKeys + j * kLanes));
      UNROLLED for (int i = 0; i < kHeight; i++) sums[i][j] = multiply_add(left[i], right, sums[i][j]);
    }
  }
  UNROLLED for (int n = 0; n < kHeight * kWidth; n++) store(place(n), sums[n / kWidth][n % kWidth]);
}

// The same for up to kRows rows, and at least `columns` columns.
inline void multiply(float* out, const float* a, const float* b, Index rows, Index columns, Index depth, bool add,
                     Prefetch& prefetch) {
  for (Index j = 0; j < columns; j += kVectors * kLanes) {
    in_parts<kRows>(rows, [&](auto height, Index) {
      auto run = columns - j > kVectors / 2 * kLanes ? tile<height, kVectors> : tile<height, kVectors / 2>;
      run(out + j, a, b + j, depth, add, prefetch);
    });
  }
}

// Some of a request's queries, in the heads that read one K/V head. Each query in each of those heads is a row.
struct Part {
  Index r, head, offset, queries;
};

// Attends for some parts. Neighbours among them share each block that is the same for them.
class Task {
 public:
  static constexpr Index kMostRows = 192;

  Task(const Call& call, const Format& format, const Part* parts, const Part* end) : c(call), format(format) {
    for (const Part* part = parts; part < end; part++) size += part->queries * c.group();
    Index channels = divide_up(c.dim, kKeys) * kKeys;
    square = scratch(kKeys * kKeys + size * (kKeys + 2 * channels + sizeof(Row) / sizeof(float)));
    scores = square + kKeys * kKeys, q = scores + size * kKeys, weighted = q + size * channels;
    Row* row = rows = reinterpret_cast<Row*>(weighted + size * channels);
    std::fill_n(weighted, size * channels, 0.f);
    for (const Part* part = parts; part < end; part++) {
      Index r = part->r, group = c.group();
      for (Index query = part->offset; query < part->offset + part->queries; query++) {
        for (Index head = part->head * group; head < (part->head + 1) * group; head++) {
          float peak = std::max(c.sinks[head], kLowest);
          Index place = ((c.starts[r] + query) * c.heads + head) * c.dim;
          *row++ = {Floats{float(peak > kLowest)}, peak, part, c.contexts[r] - c.lens[r] + query, place};
        }
      }
    }
  }

  void run() {
    if (c.keep) walk(c.kept_q, true);
    walk(c.q, false);
    for (Index i = 0; i < size; i++) {
      float share = 1 / sum_of(rows[i].total);
      for (Index d = 0; d < c.dim; d += kKeys) scaled(c.out + rows[i].place + d, weighted + at(i, d), width(d), share);
    }
  }

 private:
  // A score may pass a row's `peak` by this much before its sums are rescaled, which is then seldom.
  static constexpr float kSlack = 4;

  // It sees the keys from `start` to `end`. Both rise along a part.
  struct Row {
    Floats total;
    float peak;
    const Part* part;
    Index position, place, start, end;
  };

  // The rows from `first` to `last` read `count` keys from `key` on.
  struct Visit {
    const Part* part;
    Index first, last, key, count;
  };

  // Where row `i` lies in the strip of `q` or `weighted` that starts at channel `d`, and that strip's channels.
  Index at(Index i, Index d) const { return d * size + i * kKeys; }
  Index width(Index d) const { return std::min<Index>(kKeys, c.dim - d); }

  static void scaled(float* to, const float* from, Index count, float factor) {
    Index n = 0;
    for (; n + kLanes <= count; n += kLanes) store(to + n, load(from + n) * factor);
    for (; n < count; n++) to[n] = from[n] * factor;
  }

  void walk(const float* queries, bool kept) {
    for (Index i = 0; i < size; i++) {
      Row& row = rows[i];
      row.start = kept ? 0 : c.window_start(row.part->r, row.position);
      row.end = kept ? std::min(row.position + 1, c.keep) : row.position + 1;
      for (Index d = 0; d < c.dim; d += kKeys) scaled(q + at(i, d), queries + row.place + d, width(d), c.scale);
    }
    std::vector<Visit> visits = plan();
    for (size_t n = 0; n < visits.size(); n++) {
      const Visit &visit = visits[n], next = n + 1 < visits.size() ? visits[n + 1] : Visit{visit.part};
      Index vectors = 2 * visit.count * divide_up(c.dim, kLanes), tiles = divide_up(visit.last - visit.first, kRows);
      Block coming(c, next.part->r, next.part->head, next.key, next.count);
      Prefetch prefetch(c, coming, 1 + vectors / kLanes + tiles * vectors / (kVectors * kPause));
      attend(visit, prefetch);
    }
  }

  // A part's blocks start at its own first key, so that they do not depend on its neighbours.
  std::vector<Visit> plan() const {
    std::vector<Visit> visits;
    for (Index done = 0, found = true; found; done += kKeys) {
      found = false;
      for (Index first = 0, last; first < size; first = last) {
        last = first + rows[first].part->queries * c.group();
        Index key = rows[first].start + done, count = std::min<Index>(kKeys, rows[last - 1].end - key);
        if (count <= 0) continue;
        Visit visit{rows[first].part, first, last, key, count};
        if (found && visits.back().last == first && same_block(visits.back(), visit)) {
          visits.back().last = last;
        } else {
          visits.push_back(visit);
        }
        found = true;
      }
    }
    return visits;
  }

  // The counts must be equal too: a weight of 0 would not hide a NaN that lies past the shorter context.
  bool same_block(const Visit& a, const Visit& b) const {
    if (a.part->head != b.part->head || a.key != b.key || a.count != b.count) return false;
    for (Index n = a.key / c.page_size; n * c.page_size < a.key + a.count; n++) {
      if (c.page(a.part->r, n) != c.page(b.part->r, n)) return false;
    }
    return true;
  }

  // Each pass takes all the rows, so that its square stays in the nearest cache.
  void attend(const Visit& visit, Prefetch& prefetch) {
    Slots slots(c, Block(c, visit.part->r, visit.part->head, visit.key, visit.count));
    // Calls `run` for each tile's rows, with the number of keys up to the last that any of them sees.
    auto tiles = [&](auto run) {
      for (Index first = visit.first; first < visit.last; first += kRows) {
        Index count = std::min<Index>(kRows, visit.last - first), seen = 0;
        for (const Row* row = rows + first; row < rows + first + count; row++) {
          if (row->start < visit.key + visit.count) seen = std::max(seen, std::min(row->end - visit.key, visit.count));
        }
        if (seen > 0) run(first, count, seen);
      }
    };
    for (Index d = 0; d < c.dim; d += kKeys) {
      format.keys(square, slots, d, width(d), prefetch);
      tiles([&](Index first, Index count, Index seen) {
        multiply(scores + first * kKeys, q + at(first, d), square, count, seen, width(d), d > 0, prefetch);
      });
    }
    tiles([&](Index first, Index count, Index) {
      for (Index i = first; i < first + count; i++) weigh(i, visit.key);
    });
    for (Index d = 0; d < c.dim; d += kKeys) {
      format.values(square, slots, c.dim + d, width(d), prefetch);
      tiles([&](Index first, Index count, Index seen) {
        multiply(weighted + at(first, d), scores + first * kKeys, square, count, width(d), seen, true, prefetch);
      });
    }
  }

  // Turns a row's scores into weights. The scores of keys that it does not see may hold anything.
  void weigh(Index i, Index key) {
    Row& row = rows[i];
    float* own = scores + i * kKeys;
    if (float cap = c.soft_cap) {
      for (int j = 0; j < kKeys; j += kLanes) store(own + j, tanh_of(load(own + j) * (1 / cap)) * cap);
    }
    if (row.start > key || row.end < key + kKeys) {
      float start = std::clamp<Index>(row.start - key, 0, kKeys), end = std::clamp<Index>(row.end - key, 0, kKeys);
      Floats lanes = {};
      UNROLLED for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
      UNROLLED for (int j = 0; j < kKeys; j += kLanes) {
        Floats place = lanes + float(j);
        store(own + j, (place >= start) & (place < end) ? load(own + j) : all(kHidden));
      }
    }
    Floats highest = all(row.peak), total = row.total;
    UNROLLED for (int j = 0; j < kKeys; j += kLanes) highest = larger(load(own + j), highest);
    if (float peak = max_of(highest); peak - row.peak > kSlack) {
      Floats decay = exp_of(all(row.peak - peak));
      for (Index d = 0; d < c.dim; d += kKeys) scaled(weighted + at(i, d), weighted + at(i, d), kKeys, decay[0]);
      row.peak = peak, total *= decay;
    }
    float peak = row.peak;
    for (int j = 0; j < kKeys; j += kLanes) {
      Floats weights = exp_of(load(own + j) - peak);
      store(own + j, weights), total += weights;
    }
    row.total = total;
  }

  const Call& c;
  const Format& format;
  Index size = 0;
  Row* rows;
  float *square, *scores, *q, *weighted;
};

// The valid requests in the order of their tables, so that those whose tables start alike are neighbours.
inline std::vector<Index> sorted_requests(const Call& c) {
  auto table = [&](Index r) { return c.tables + r * c.width; };
  auto end = [&](Index r) { return table(r) + std::min(divide_up(c.contexts[r], c.page_size), c.width); };
  auto before = [&](Index a, Index b) { return std::lexicographical_compare(table(a), end(a), table(b), end(b)); };
  std::vector<Index> requests;
  for (Index r = 0; r < c.requests; r++) {
    if (c.valid(r)) requests.insert(std::upper_bound(requests.begin(), requests.end(), r, before), r);
  }
  return requests;
}

// Zeros for the tokens of no request.
inline void clear_gaps(const Call& c) {
  Index covered = 0, row = c.heads * c.dim;
  for (Index r = 0; r < c.requests; r++) {
    if (!c.valid(r)) continue;
    if (c.starts[r] > covered) std::fill(c.out + covered * row, c.out + c.starts[r] * row, 0.f);
    covered = std::max<Index>(covered, c.starts[r] + c.lens[r]);
  }
  std::fill(c.out + covered * row, c.out + c.tokens * row, 0.f);
}

// Every write comes before any read, so a row may read what another writes.
inline void attend(const Call& c, const Format& format) {
  // Long tasks share and prefetch more, and short ones let the threads end together.
  constexpr Index kTasksPerThread = 3;
  // Reading a key takes as long as multiplying it by this many rows.
  constexpr Index kReadCost = 8;
  std::vector<Index> requests = sorted_requests(c);
  clear_gaps(c);
  Team::get().run(requests.size(), 2 * kReadCost * c.tokens * c.kv_heads * c.dim,
                  [&](Index n) { format.write(c, requests[n]); });

  auto cost = [&](const Part& part) {
    Index keys = std::min(c.contexts[part.r] - c.lens[part.r] + part.offset + part.queries, c.window + c.keep);
    return 2 * (part.queries * c.group() + kReadCost) * keys * c.dim;
  };
  std::vector<Part> parts;
  Index work = 0, most = std::max<Index>(Task::kMostRows / c.group(), 1);
  for (Index head = 0; head < c.kv_heads; head++) {
    for (Index r : requests) {
      // The longest first, so that the threads end together.
      for (Index offset = (c.lens[r] - 1) / most * most; offset >= 0; offset -= most) {
        parts.push_back({r, head, offset, std::min(most, c.lens[r] - offset)});
        work += cost(parts.back());
      }
    }
  }
  std::vector<Index> cuts;
  Index share = work / (kTasksPerThread * Team::get().size), rows = Task::kMostRows, spent = 0;
  for (Index n = 0; n < Index(parts.size()); n++) {
    Index more = parts[n].queries * c.group();
    if (rows + more > Task::kMostRows || spent + cost(parts[n]) / 2 > share) cuts.push_back(n), rows = spent = 0;
    rows += more, spent += cost(parts[n]);
  }
  cuts.push_back(parts.size());
  Team::get().run(cuts.size() - 1, work,
                  [&](Index n) { Task(c, format, parts.data() + cuts[n], parts.data() + cuts[n + 1]).run(); });
}

}  // namespace paged
