// y += x @ A @ B in float32, where each row has its own adapter: both grouped matmuls of LoRA in one call.
//
// Rows are read and written where they lie, and outputs lie along the vectors. Every sum runs in order, so a row's bits
// depend on no other row, and zeros that pad a rank change none.
#pragma once

#include <vector>

#include "threads.h"

namespace lora {

// The sums of so many rows and vectors fit in registers. A task's rows stay in a core's own cache.
constexpr int kRows = 4, kVectors = kRoomy ? 4 : 2, kTaskRows = 16;

struct Bytes {
  const char *at, *end;
};

template <class T>
struct Matrix {
  const T* values;
  Index depth, width;

  Bytes bytes() const {
    return {reinterpret_cast<const char*>(values), reinterpret_cast<const char*>(values + depth * width)};
  }
};

// The matrices are small, so the processor's own prefetching would start too late. This fetches those that come next,
// in the order that they lie in, as fast as the loops read.
struct Ahead {
  Bytes now;
  const Bytes *next, *last;

  template <int kBytes>
  INLINE void advance() {
    if (now.at >= now.end) {
      if (next == last) return;
      now = *next++;
    }
    UNROLLED for (int line = 0; line < kBytes; line += kLine) __builtin_prefetch(now.at + line, 0, 2);
    now.at += divide_up(kBytes, kLine) * kLine;
  }
};

// out[i][column...] += in[i] @ (some columns of the matrix), for kHeight rows.
template <int kHeight, int kWidth, class T>
INLINE void add_tile(float* const* out, const float* const* in, Matrix<T> matrix, Index column, Ahead& fetched) {
  Floats sums[kHeight][kWidth] = {};
  Ahead ahead = fetched;
  auto add = [&](Index k, auto read) __attribute__((always_inline)) {
    Floats right[kWidth];
    UNROLLED for (int v = 0; v < kWidth; v++) right[v] = read(k * matrix.width + column + v * kLanes);
    UNROLLED for (int i = 0; i < kHeight; i++) {
      Floats left = all(in[i][k]);
      UNROLLED for (int v = 0; v < kWidth; v++) sums[i][v] = multiply_add(left, right[v], sums[i][v]);
    }
  };
  // A vector may run on into the next row, as those lanes are never written, but not past the end of the matrix.
  Index size = matrix.depth * matrix.width, over = column + kWidth * kLanes - matrix.width, k = 0;
  for (Index whole = matrix.depth - (over > 0 ? divide_up(over, matrix.width) : 0); k < whole; k++) {
    ahead.advance<kWidth * kLanes * sizeof(T)>();
    add(k, [&](Index at) { return load(matrix.values + at); });
  }
  for (; k < matrix.depth; k++) {
    add(k, [&](Index at) { return load_first(matrix.values + at, std::min<Index>(kLanes, size - at)); });
  }
  fetched = ahead;
  UNROLLED for (int n = 0; n < kHeight * kWidth; n++) {
    Index first = column + n % kWidth * kLanes;
    float* to = out[n / kWidth] + first;
    Floats sum = sums[n / kWidth][n % kWidth];
    if (first + kLanes <= matrix.width) {
      store(to, load(to) + sum);
    } else {
      for (Index lane = 0; first + lane < matrix.width; lane++) to[lane] += sum[lane];
    }
  }
}

template <class T>
void add_product(float* const* out, const float* const* in, Index rows, Matrix<T> matrix, Ahead& ahead) {
  in_parts<kRows>(rows, [&](auto height, Index row) __attribute__((always_inline)) {
    in_parts<kVectors>(divide_up(matrix.width, kLanes), [&](auto width, Index vector) __attribute__((always_inline)) {
      add_tile<height, width>(out + row, in + row, matrix, vector * kLanes, ahead);
    });
  });
}

struct Task {
  Index adapter, first, rows;
};

template <class T>
struct Adapters {
  const float* x;
  float* y;
  const int32_t *order, *sizes;  // The rows by adapter, and how many each adapter has.
  Index rows, adapters, outputs;
  Matrix<T> a;               // The first adapter's. The others' follow it.
  std::vector<Matrix<T>> b;  // The same for each part.

  void run() const {
    std::vector<Task> tasks;
    Index start = 0;
    for (Index adapter = 0, size; adapter < adapters; adapter++, start += size) {
      size = std::clamp<Index>(sizes[adapter], 0, rows - start);
      for (Index row = 0; row < size; row += kTaskRows) {
        tasks.push_back({adapter, start + row, std::min<Index>(kTaskRows, size - row)});
      }
    }
    Index work = start * (a.depth * a.width + b[0].depth * outputs);
    Team::get().run(tasks.size(), work, [&](size_t n) {
      add(tasks[n], tasks[std::min(n + Team::get().size, tasks.size() - 1)].adapter);
    });
  }

 private:
  static Matrix<T> of(Matrix<T> first, Index adapter) {
    return {first.values + adapter * first.depth * first.width, first.depth, first.width};
  }

  // `likely` is the adapter that this thread will probably take next.
  void add(const Task& task, Index likely) const {
    auto [adapter, first, count] = task;
    float *inner = scratch(count * a.width), *to[kTaskRows], *out[kTaskRows];
    const float* from[kTaskRows];
    std::fill(inner, inner + count * a.width, 0.f);
    for (Index i = 0; i < count; i++) {
      Index row = std::clamp<Index>(order[first + i], 0, rows - 1);
      from[i] = x + row * a.depth, to[i] = inner + i * a.width, out[i] = y + row * outputs;
    }
    std::vector<Bytes> coming;
    for (Matrix<T> part : b) coming.push_back(of(part, adapter).bytes());
    if (likely != adapter) coming.push_back(of(a, likely).bytes());
    Ahead ahead{{}, coming.data(), coming.data() + coming.size()};
    add_product(to, from, count, of(a, adapter), ahead);
    for (size_t part = 0; part < b.size(); part++) {
      add_product(out, to, count, of(b[part], adapter), ahead);
      for (Index i = 0; i < count; i++) to[i] += b[part].depth, out[i] += b[part].width;
    }
  }
};

}  // namespace lora
