// The grouped matmul of floats and MXFP4. Each matrix, [inputs, outputs], is read where it lies and unpacked on the way.
//
// Outputs lie along the vectors. A product is summed in order over each block of 32 inputs, and then over the blocks,
// whatever path or task it falls in. So a row's bits depend on no other row, and not on the size of its group.
#pragma once

#include <vector>

#include "threads.h"

// A byte of MXFP4: the codes of an even input and, above it, of the next.
struct CodePair {
  uint8_t bits;
};

namespace grouped {

// A tile is kBlock inputs by kColumns outputs. MXFP4 has a scale for each of its columns.
constexpr int kBlock = 32, kVectors = 4, kColumns = kVectors * kLanes;
// The rows whose sums fit in registers, and those that leave room to unpack as well. Only AVX2 has as few as 16.
constexpr int kPanelRows = kLanes == 8 ? 3 : 6, kDirectRows = kLanes == 8 ? 2 : 4;

template <class T>
constexpr bool kPacked = std::is_same_v<T, CodePair>;
template <class T>
constexpr int kInputsPerRow = kPacked<T> ? 2 : 1;

// The values of the codes in the low four bits: a sign, two bits of exponent and one of fraction.
INLINE Floats decode(Words codes) {
#if defined(X86) && defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(codes), Floats{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
#elif defined(X86)
  // The table has room for only the sizes. Each is stored with its code mixed in, which leaves the sign when undone.
  Words sizes = Words(Floats{0, .5, 1, 1.5, 2, 3, 4, 6}) ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
  return Floats(Words(_mm256_permutevar8x32_ps(__m256(sizes), __m256i(codes))) ^ codes << 28);
#else
  // The exponent's bias moves from 1 to 127. The code 1 is subnormal, and stands for a half.
  Ints size = Ints(codes & 7);
  return Floats(Words(size < 2 ? -size & 252 : size + 252) << 22 | (codes & 8) << 28);
#endif
}

// One row of a tile, whose `vector(input, v)` unpacks the v-th vector of one of its inputs.
template <class T>
struct TileRow {
  const T* values;

  INLINE explicit TileRow(const T* row) : values(row) {}
  INLINE Floats vector(int, int v) const { return load(values + v * kLanes); }
};

// A lane has the bytes of four columns, so vector v gets every fourth column from v on.
template <>
struct TileRow<CodePair> {
  Words codes;

  INLINE explicit TileRow(const CodePair* row) : codes(Words(in_register(bits_at<Floats>(row)))) {}
  INLINE Floats vector(int input, int v) const { return decode(codes >> (8 * v + 4 * input)); }
};

// Fetches a task's weights in the order that they lie in, which memory serves far sooner than the order of the tiles.
struct Prefetcher {
  const char *at, *row_end;
  Index row_bytes, stride;

  Prefetcher(const void* start, Index row_bytes, Index stride)
      : at(static_cast<const char*>(start)), row_end(at + row_bytes), row_bytes(row_bytes), stride(stride) {}

  template <int kBytes>
  INLINE void advance() {
    UNROLLED for (int line = 0; line < kBytes; line += kLine) __builtin_prefetch(at + line);
    if ((at += kBytes) == row_end) row_end += stride, at = row_end - row_bytes;
  }
};

// sums += factors * (x @ tile) for kRows rows, where x is [kRows, kBlock]. `each()` is called at every row of the tile.
template <int kRows, class T, class Each>
INLINE void add_tile(float* sums, const float* x, const T* tile, Index stride, Index depth, const Floats* factors,
                     Each each) {
  Floats block[kRows][kVectors] = {};
  for (const float* end = x + depth; x < end; x += kInputsPerRow<T>, tile += stride) {
    each();
    TileRow<T> row(tile);
    UNROLLED for (int input = 0; input < kInputsPerRow<T>; input++) {
      Floats left[kRows];
      UNROLLED for (int i = 0; i < kRows; i++) left[i] = in_register(all(x[i * kBlock + input]));
      UNROLLED for (int v = 0; v < kVectors; v++) {
        Floats right = in_register(row.vector(input, v));
        UNROLLED for (int i = 0; i < kRows; i++) block[i][v] = multiply_add(left[i], right, block[i][v]);
      }
    }
  }
  UNROLLED for (int n = 0; n < kRows * kVectors; n++) {
    float* to = sums + n * kLanes;
    store(to, multiply_add(block[n / kVectors][n % kVectors], factors[n % kVectors], load(to)));
  }
}

// The same for a tile that is unpacked already, and so one copy of this code serves every format.
__attribute__((noinline)) inline void add_panel(float* sums, const float* x, Index rows, const float* panel,
                                                Index depth, const Floats* factors) {
  in_parts<kPanelRows>(rows, [&](auto count, Index first) __attribute__((always_inline)) {
    add_tile<count>(sums + first * kColumns, x + first * kBlock, panel, kColumns, depth, factors, [] {});
  });
}

// Some rows of one group, and some tiles' worth of its outputs.
struct Task {
  Index group, first_row, rows, first_tile, tiles;
};

// Cuts the groups into tasks. A size that is negative counts as zero, and rows past the end are dropped.
inline std::vector<Task> plan(const int32_t* sizes, Index groups, Index rows, Index tiles, Index tile_row_bytes) {
  // A task's sums and two blocks of its weights have to stay in a core's own cache.
  constexpr Index kMostRows = 192, kSumBytes = 1 << 18, kRowBytes = 1 << 14, kTasksPerThread = 4;
  Index live = std::count_if(sizes, sizes + groups, [](int32_t size) { return size > 0; });
  Index fewest_cuts = std::min(tiles, divide_up(kTasksPerThread * Team::get().size, std::max<Index>(live, 1)));
  std::vector<Task> tasks;
  for (Index group = 0, start = 0, size; group < groups; group++, start += size) {
    size = std::clamp<Index>(sizes[group], 0, rows - start);
    if (!size) continue;
    Index parts = divide_up(size, kMostRows), part_rows = divide_up(size, parts);
    Index widest = std::min(kRowBytes / tile_row_bytes, kSumBytes / (4 * kColumns * part_rows));
    Index cuts = std::max(fewest_cuts, divide_up(tiles, widest));
    for (Index cut = 0; cut < cuts; cut++) {
      Index first_tile = tiles * cut / cuts, end_tile = tiles * (cut + 1) / cuts;
      for (Index row = 0; row < size; row += part_rows) {
        tasks.push_back({group, start + row, std::min(part_rows, size - row), first_tile, end_tile - first_tile});
      }
    }
  }
  return tasks;
}

template <class T>
struct Matmul {
  const float* x;
  const T* kernel;
  const uint8_t* scales;  // For each group in MXFP4, `scale_rows` of `outputs` exponents.
  const int32_t* sizes;
  float* out;  // Rows of no group are left as they are.
  Index rows, groups, inputs, outputs, scale_rows;

  void run() const {
    std::vector<Task> tasks = plan(sizes, groups, rows, divide_up(outputs, kColumns), kTileRowBytes);
    Team::get().run(tasks.size(), rows * inputs * outputs, [&](Index n) { multiply(tasks[n]); });
  }

 private:
  static constexpr int kTileRowBytes = kColumns * sizeof(T), kTileRows = kBlock / kInputsPerRow<T>;

  void multiply(const Task& task) const {
    Index tile_sums = task.rows * kColumns, first_column = task.first_tile * kColumns;
    float *sums = scratch(task.tiles * tile_sums + task.rows * kBlock), *x_block = sums + task.tiles * tile_sums;
    std::fill(sums, x_block, 0.f);
    Index matrix_size = inputs / kInputsPerRow<T> * outputs;
    const T* matrix = kernel + task.group * matrix_size;
    Prefetcher ahead(matrix + first_column, task.tiles * kTileRowBytes, outputs * sizeof(T));
    for (Index n = 0; n < task.tiles * kTileRows; n++) ahead.advance<kTileRowBytes>();
    for (Index k = 0; k < inputs; k += kBlock) {
      Index depth = std::min<Index>(kBlock, inputs - k), tile_rows = depth / kInputsPerRow<T>;
      const T* block = matrix + k / kInputsPerRow<T> * outputs;
      // What follows the last block may be an expert that nobody chose, so the fetches stay in one row of this.
      if (k + kBlock >= inputs) ahead = Prefetcher(block + first_column, ahead.row_bytes, 0);
      // Side by side, since rows whose length is a power of two would evict each other.
      for (Index i = 0; i < task.rows; i++) widen(x_block + i * kBlock, x + (task.first_row + i) * inputs + k, depth);
      for (Index n = 0; n < task.tiles; n++) {
        Index column = first_column + n * kColumns, stride = outputs;
        Floats factors[kVectors];
        find_factors(factors, task.group, k / kBlock, column);
        // A tile may run on into the next row, as those lanes are never written, but not past the end of the matrix.
        const T* tile = block + column;
        T padded[kTileRows][kColumns];
        if (block - matrix + (tile_rows - 1) * outputs + column + kColumns > matrix_size) {
          std::memset(padded, 0, sizeof padded);
          for (Index j = 0; j < tile_rows; j++) std::copy_n(tile + j * outputs, outputs - column, padded[j]);
          tile = padded[0], stride = kColumns;
        }
        if (task.rows <= kDirectRows) {
          few(sums + n * tile_sums, x_block, task.rows, tile, stride, depth, factors, ahead);
        } else {
          many(sums + n * tile_sums, x_block, task.rows, tile, stride, depth, factors, ahead);
        }
      }
    }
    for (Index n = 0; n < task.tiles; n++) write(task, first_column + n * kColumns, sums + n * tile_sums);
  }

  // What a tile's sums are multiplied by: its scales for MXFP4, and otherwise ones.
  INLINE void find_factors(Floats* factors, Index group, Index block, Index column) const {
    if constexpr (kPacked<T>) {
      const uint8_t* from = scales + (group * scale_rows + block) * outputs + column;
      __builtin_prefetch(from + outputs);
      uint8_t padded[kColumns];
      if (block * outputs + column + kColumns > scale_rows * outputs) {
        std::fill(std::copy_n(from, outputs - column, padded), padded + kColumns, 0);
        from = padded;
      }
      Words exponents = bits_at<Words>(from);
      UNROLLED for (int v = 0; v < kVectors; v++) factors[v] = Floats((exponents >> 8 * v & 255) << 23);
    } else {
      UNROLLED for (int v = 0; v < kVectors; v++) factors[v] = all(1);
    }
  }

  // Memory sets the pace, so the weights go straight to registers.
  static INLINE void few(float* sums, const float* x, Index rows, const T* tile, Index stride, Index depth,
                         const Floats* factors, Prefetcher& ahead) {
    in_parts<kDirectRows>(rows, [&](auto count, Index) __attribute__((always_inline)) {
      add_tile<count>(sums, x, tile, stride, depth, factors, [&] { ahead.advance<kTileRowBytes>(); });
    });
  }

  // Arithmetic does, so the tile is unpacked once for all the rows, and the fetches are spread among them.
  static INLINE void many(float* sums, const float* x, Index rows, const T* tile, Index stride, Index depth,
                          const Floats* factors, Prefetcher& ahead) {
    alignas(kLine) float panel[kBlock * kColumns];
    for (Index k = 0; k < depth; k += kInputsPerRow<T>, tile += stride) {
      TileRow<T> row(tile);
      UNROLLED for (int n = 0; n < kInputsPerRow<T> * kVectors; n++) {
        store(panel + k * kColumns + n * kLanes, row.vector(n / kVectors, n % kVectors));
      }
    }
    for (Index first = 0, fetched = 0; first < rows; first += kPanelRows) {
      Index end = std::min(first + kPanelRows, rows);
      for (; fetched * rows < end * kTileRows; fetched++) ahead.advance<kTileRowBytes>();
      add_panel(sums + first * kColumns, x + first * kBlock, end - first, panel, depth, factors);
    }
  }

  void write(const Task& task, Index column, const float* sums) const {
    Index width = std::min<Index>(kColumns, outputs - column);
    for (Index i = 0; i < task.rows; i++, sums += kColumns) {
      float* to = out + (task.first_row + i) * outputs + column;
      if constexpr (kPacked<T>) {
        for (int j = 0; j < width; j++) to[j] = sums[j % kVectors * kLanes + j / kVectors];
      } else {
        std::copy_n(sums, width, to);
      }
    }
  }
};

}  // namespace grouped
