// The matmul with a quantised weight, dense and grouped. Each strip is read where it lies and unpacked on the way.
//
// A product is summed in order over each block of 32 inputs, scaled, and added to its total in order, whatever tile or
// task it falls in. So a row's bits depend on no other row, and not on how many there are. With rounded rows, a weight
// that has one scale for each output scales the total instead.
#pragma once

#include <vector>

#include "paired.h"
#include "strips.h"
#include "threads.h"

namespace quantized {

// Fetches the next columns while a tile works, some `lines` for each of its blocks.
struct Prefetcher {
  const char* at;
  Index lines;

  INLINE void advance() {
    for (Index line = 0; line < lines; line++, at += kLine) __builtin_prefetch(at, 0, 2);
  }
};

// Like `in_parts`, but each smaller size is a power of two, so that less code is compiled.
template <int kMost, class Run>
INLINE void in_halves(Index count, Run run, Index first = 0) {
  for (; first + kMost <= count; first += kMost) run(std::integral_constant<int, kMost>(), first);
  if constexpr (kMost > 1) in_halves<(kMost > 4 ? 4 : kMost / 2)>(count, run, first);
}

// Where a tile's totals go: its first row, of `width` outputs.
struct Output {
  float* to;
  Index width;

  // A long prefill's outputs are in no cache, and a store that misses holds up all after it.
  template <int kRows, int kVectors>
  INLINE void prefetch(const Columns<kVectors>& columns) const {
    UNROLLED for (int n = 0; n < kRows * kVectors; n++) {
      __builtin_prefetch(to + n / kVectors * width + columns.first[n % kVectors], 1);
    }
  }

  template <int kRows, int kVectors>
  INLINE void write(const Columns<kVectors>& columns, const Floats (&totals)[kRows][kVectors]) const {
    UNROLLED for (int v = 0; v < kVectors; v++) {
      Index first = columns.first[v];
      if (first + kLanes <= width) {
        UNROLLED for (int i = 0; i < kRows; i++) store(to + i * width + first, totals[i][v]);
      } else if (first < width) {
        UNROLLED for (int i = 0; i < kRows; i++) store_first(to + i * width + first, totals[i][v], width - first);
      }
    }
  }
};

template <class T>
INLINE Floats zero_points(const Strips& weight, Index at) {
  return weight.zeros && !std::is_same_v<T, float> ? load(weight.zeros + at) : all(Lanes<T>::kZero);
}

// kRows rows of floats, which are `stride` apart, times some columns.
template <int kRows, class T, int kVectors>
__attribute__((noinline)) void tile(const float* x, Index stride, const Strips& weight, const Columns<kVectors>& columns,
                                    Output out, Prefetcher& prefetcher) {
  using Reader = Lanes<T>;
  Prefetcher ahead = prefetcher;
  Floats totals[kRows][kVectors] = {};
  out.prefetch<kRows>(columns);
  for (Index group = 0, at = 0; group < weight.groups * kStrip; group += kStrip) {
    Floats zeros[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++) zeros[v] = zero_points<T>(weight, columns.scales[v] + group);
    for (Index block = 0; block < weight.group_blocks; block++) {
      ahead.advance();
      Floats sums[kRows][kVectors] = {};
      _Pragma("GCC unroll 1") for (const float* end = x + kBlockInputs; x < end; x += Reader::kInputs) {
        UNROLLED for (int input = 0; input < Reader::kInputs; input++) {
          Floats right[kVectors];
          UNROLLED for (int v = 0; v < kVectors; v++) {
            right[v] = in_register(Reader(columns.codes[v] + at, zeros[v]).vector(input));
          }
          UNROLLED for (int i = 0; i < kRows; i++) {
            Floats left = in_register(all(x[i * stride + input]));
            UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = multiply_add(left, right[v], sums[i][v]);
          }
        }
        at += Reader::kBytes;
      }
      UNROLLED for (int v = 0; v < kVectors; v++) {
        Floats scales = weight.scales_at(columns.scales[v] + group);
        UNROLLED for (int i = 0; i < kRows; i++) totals[i][v] = multiply_add(sums[i][v], scales, totals[i][v]);
      }
    }
  }
  prefetcher = ahead;
  out.write(columns, totals);
}

template <int kRows, int kVectors>
INLINE void scale_totals(Floats (&totals)[kRows][kVectors], const Strips& weight, const Columns<kVectors>& columns) {
  UNROLLED for (int v = 0; v < kVectors; v++) {
    Floats scales = weight.scales_at(columns.scales[v]);
    UNROLLED for (int i = 0; i < kRows; i++) totals[i][v] *= scales;
  }
}

// The same for rounded rows, with integer dot products.
template <int kRows, class T, int kVectors>
__attribute__((noinline)) void tile(const RoundedBlock* x, Index stride, const Strips& weight,
                                    const Columns<kVectors>& columns, Output out, Prefetcher& prefetcher) {
  constexpr int kBits = Lanes<T>::kBits, kRuns = kBlockInputs / 4;
  using Product = Dot<kBits>;
  bool scaled_last = weight.scaled_last();
  Prefetcher ahead = prefetcher;
  Floats totals[kRows][kVectors] = {};
  out.prefetch<kRows>(columns);
  for (Index group = 0, at = 0; group < weight.groups * kStrip; group += kStrip) {
    for (const RoundedBlock* end = x + weight.group_blocks; x < end; x++) {
      ahead.advance();
      Ints sums[kRows][kVectors];
      UNROLLED for (int i = 0; i < kRows; i++) {
        UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = Product::start(x[i * stride].offset);
      }
      UNROLLED for (int run = 0; run < kRuns; run++) {
        Words right[kVectors];
        UNROLLED for (int v = 0; v < kVectors; v++) {
          Words codes = bits_at<Words>(columns.codes[v] + at + run * kBits / 8 * Lanes<T>::kBytes);
          right[v] = kBits == 8 ? Product::operand(codes) : codes >> run % 2 * 4 & 0x0f0f0f0f;
        }
        UNROLLED for (int i = 0; i < kRows; i++) {
          Words left = Words{} + bits_at<uint32_t>(x[i * stride].codes + 4 * run);
          UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = Product::add(sums[i][v], right[v], left);
        }
      }
      at += kRuns * kBits / 8 * Lanes<T>::kBytes;
      // `more` times a row's offset is still missing from its sums.
      auto add = [&](auto scales, auto more) __attribute__((always_inline)) {
        UNROLLED for (int v = 0; v < kVectors; v++) {
          Index place = columns.scales[v] + group;
          auto scale = scales(place);
          auto times = more(place);
          UNROLLED for (int i = 0; i < kRows; i++) {
            const RoundedBlock& row = x[i * stride];
            Ints exact = Product::finish(sums[i][v], row.offset) + times * row.offset;
            totals[i][v] = multiply_add(__builtin_convertvector(exact, Floats), scale * all(row.scale), totals[i][v]);
          }
        }
      };
      auto own_scales = [&](Index place) { return weight.scales_at(place); };
      auto none = [](Index) { return 0; };
      if (scaled_last) {
        add([](Index) { return 1.f; }, none);
      } else if (!weight.zeros) {
        add(own_scales, none);
      } else {
        add(own_scales, [&](Index place) {
          return __builtin_convertvector(load(weight.zeros + place), Ints) + (Product::kBias - 1);
        });
      }
    }
  }
  prefetcher = ahead;
  if (scaled_last) scale_totals(totals, weight, columns);
  out.write(columns, totals);
}

#ifdef PRODUCTS_OF_SHORTS
// The same for rows and columns that are widened already.
template <int kRows>
__attribute__((noinline)) void tile(const paired::Row* x, Index blocks, const Strips& weight,
                                    const paired::Block* panel, const Columns<paired::kVectors>& columns, Output out,
                                    Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  Floats totals[kRows][paired::kVectors] = {};
  out.prefetch<kRows>(columns);
  bool scaled_last = weight.scaled_last();
  for (Index block = 0; block < blocks; block++) {
    ahead.advance();
    paired::add(totals, x + block, blocks, panel[block], scaled_last);
  }
  prefetcher = ahead;
  if (scaled_last) scale_totals(totals, weight, columns);
  out.write(columns, totals);
}
#endif

// Some rows of one group, and some of its matrix's columns.
struct Task {
  Index matrix, first_row, rows, first_column, end_column;
};

template <class T>
struct Matmul {
  const float* x;
  Strips weight;
  const int32_t* sizes;  // Of the groups of rows, whose matrices start at `first_matrix`.
  float* out;            // Rows of no group are left as they are.
  RoundedBlock* rounded;  // Room for x if it is to be rounded, or else null.
  Index rows, groups, first_matrix, inputs, outputs;

  void run() const {
    Index total = 0;
    std::vector<Task> tasks = plan(total);
    if constexpr (!std::is_same_v<T, Float8>) {
      if (rounded) {
        round(total);
        Team::get().run(tasks.size(), total * inputs * outputs, [&](Index n) { in_integers(tasks[n]); });
        return;
      }
    }
    Team::get().run(tasks.size(), total * inputs * outputs, [&](Index n) { in_floats(tasks[n]); });
  }

 private:
  // The rows whose sums fit in registers beside two vectors of weights, and those that leave room to unpack as well.
  static constexpr int kPanelRows = 6, kDirectRows = kLanes == 8 ? 4 : 8, kIntegerRows = kLanes == 8 ? 4 : 6;
  // A task has whole tiles of any width.
  static constexpr Index kCut = std::max(4 * kLanes, kStrip);

  Index blocks() const { return inputs / kBlockInputs; }

  // A size that is negative counts as zero, and rows past the end are dropped. `total` counts the others.
  std::vector<Task> plan(Index& total) const {
    // A task's rows stay in a core's own cache, and its weights in the shared one.
    constexpr Index kRowBytes = 1 << 18, kWeightBytes = 1 << 20, kFewestRows = 48, kTasksPerThread = 2;
    Index most_rows = std::max<Index>(kRowBytes / (rounded ? 2 * inputs : 4 * inputs) / kFewestRows, 2) * kFewestRows;
    Index live = std::count_if(sizes, sizes + groups, [](int32_t size) { return size > 0; });
    Index fewest = divide_up(kTasksPerThread * Team::get().size, std::max<Index>(live, 1));
    Index tiles = divide_up(outputs, kCut);
    Index cuts = std::min(tiles, std::max(fewest, weight.strips * weight.strip_bytes / kWeightBytes));
    std::vector<Task> tasks;
    for (Index group = 0, size; group < groups; group++, total += size) {
      size = std::clamp<Index>(sizes[group], 0, rows - total);
      for (Index cut = 0; cut < cuts; cut++) {
        Index first = tiles * cut / cuts * kCut, end = std::min(tiles * (cut + 1) / cuts * kCut, outputs);
        for (Index row = 0; row < size; row += most_rows) {
          tasks.push_back({first_matrix + group, total + row, std::min(most_rows, size - row), first, end});
        }
      }
    }
    return tasks;
  }

  void round(Index count) const {
    constexpr Index kTaskBlocks = 128;
    int factor = weight.zeros ? 1 : Dot<Lanes<T>::kBits>::kBias + Lanes<T>::kZero;
    Team::get().run(divide_up(count * blocks(), kTaskBlocks), 2 * count * inputs, [&](Index task) {
      Index end = std::min((task + 1) * kTaskBlocks, count * blocks());
      for (Index n = task * kTaskBlocks; n < end; n += kLanes) {
        round_blocks(rounded + n, x + n * kBlockInputs, std::min<Index>(kLanes, end - n), factor);
      }
    });
  }

  // Calls `run(columns, out, prefetcher)` for each tile's columns, of which it makes about `passes` passes.
  template <int kVectors, class Run>
  INLINE void over_columns(const Task& task, Index passes, Run run) const {
    constexpr Index kWidth = kVectors * kLanes, kStreams = divide_up(kWidth, kStrip), kStep = kWidth / kStreams;
    // One row goes as fast as memory does. A core reads sooner in several streams than in one, so that tile's strips
    // lie far apart. The processor's own prefetcher follows them best.
    bool apart = kVectors > 2;
    Index span = divide_up(task.end_column - task.first_column, kStreams * kStrip) * kStrip;
    Index end = apart ? task.first_column + span : task.end_column;
    Index tile_bytes = weight.strip_bytes * kWidth / kStrip, lines = divide_up(tile_bytes, kLine * passes * blocks());
    const char* matrix = weight.codes + task.matrix * weight.strips * weight.strip_bytes;
    for (Index column = task.first_column; column < end; column += apart ? kStep : kWidth) {
      Index next = column + std::max<Index>(kWidth, kStrip);
      Prefetcher ahead{matrix + next * weight.strip_bytes / kStrip, !apart && next < outputs ? lines : 0};
      auto columns = Columns<kVectors>::template at<T>(weight, task.matrix, column, apart ? span : kStrip);
      run(columns, Output{out + task.first_row * outputs, outputs}, ahead);
    }
  }

  // Tiles of at most kRows rows, which read the codes themselves.
  template <int kRows, int kVectors, class Row>
  INLINE void directly(const Task& task, const Row* all_rows, Index stride) const {
    over_columns<kVectors>(task, divide_up(task.rows, kRows), [&](auto columns, Output to, Prefetcher& ahead) {
      over_rows<kRows, T>(all_rows + task.first_row * stride, stride, task.rows, columns, to, ahead);
    });
  }

  template <int kRows, class Codes, class Row, int kVectors>
  INLINE void over_rows(const Row* first_row, Index stride, Index count, const Columns<kVectors>& columns, Output to,
                        Prefetcher& ahead) const {
    in_halves<kRows>(count, [&](auto size, Index row) {
      Output part{to.to + row * outputs, outputs};
      tile<size, Codes>(first_row + row * stride, stride, weight, columns, part, ahead);
    });
  }

  void in_integers(const Task& task) const {
    if (task.rows == 1) return directly<1, 4>(task, rounded, blocks());
#ifdef PRODUCTS_OF_SHORTS
    if (std::is_same_v<T, int8_t> && task.rows >= paired::kFewestRows) return in_pairs(task);
#endif
    directly<kIntegerRows, 2>(task, rounded, blocks());
  }

#ifdef PRODUCTS_OF_SHORTS
  void in_pairs(const Task& task) const {
    Index bytes = blocks() * (sizeof(paired::Block) + task.rows * sizeof(paired::Row));
    auto* panel = reinterpret_cast<paired::Block*>(scratch(bytes / sizeof(float)));
    auto* wide = reinterpret_cast<paired::Row*>(panel + blocks());
    for (Index n = 0; n < task.rows * blocks(); n++) wide[n].widen(rounded[task.first_row * blocks() + n]);
    over_columns<2>(task, divide_up(task.rows, kIntegerRows), [&](Columns<2> columns, Output to, Prefetcher& ahead) {
      paired::widen(panel, weight, columns);
      in_halves<kIntegerRows>(task.rows, [&](auto size, Index row) {
        Output part{to.to + row * outputs, outputs};
        tile<size>(wide + row * blocks(), blocks(), weight, panel, columns, part, ahead);
      });
    });
  }
#endif

  void in_floats(const Task& task) const {
    if (task.rows == 1) return directly<1, 4>(task, x, inputs);
    if (task.rows <= 2 * kDirectRows) return directly<kDirectRows, 2>(task, x, inputs);
    // Arithmetic sets the pace, so the columns are unpacked once for all the rows.
    float* panel = scratch(inputs * kWide);
    over_columns<2>(task, divide_up(task.rows, kPanelRows), [&](Columns<2> columns, Output to, Prefetcher& ahead) {
      UNROLLED for (int v = 0; v < 2; v++) {
        unpack(panel + v * kLanes, columns.codes[v], columns.scales[v]);
        columns.codes[v] = reinterpret_cast<const char*>(panel + v * kLanes);
      }
      over_rows<kPanelRows, float>(x + task.first_row * inputs, inputs, task.rows, columns, to, ahead);
    });
  }

  __attribute__((noinline)) void unpack(float* to, const char* codes, Index scales) const {
    using Reader = Lanes<T>;
    for (Index group = 0; group < weight.groups; group++) {
      Floats zeros = zero_points<T>(weight, scales + group * kStrip);
      for (Index k = 0; k < weight.group_blocks * kBlockInputs; k += Reader::kInputs, codes += Reader::kBytes) {
        Reader reader(codes, zeros);
        UNROLLED for (int input = 0; input < Reader::kInputs; input++, to += kWide) store(to, reader.vector(input));
      }
    }
  }
};

}  // namespace quantized
