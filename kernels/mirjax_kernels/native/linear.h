// out = x @ weight.T, in float32. The weight is read once, where it lies, and widened on the way.
#pragma once

#include "threads.h"

template <class T>
struct Linear {
  const float* x;
  const T* weight;
  float* out;
  float* panels;  // Room for x, with its tokens padded to kWide.
  Index tokens, inputs, outputs;

  // The shape alone picks the order of the sums, so no row's bits depend on another row.
  void run() {
    Index padded = tokens;
    tokens = skip_padding(x, out, padded, inputs, outputs);
    if (!tokens) return;
    padded >= kWide ? many() : tokens == 1 ? few<1, 8>() : tokens == 2 ? few<2, 4>() : few<4, kRoomy ? 6 : 3>();
  }

 private:
  // A task's share of the weight, and of x. Both have to stay in a core's own cache.
  static constexpr Index kWeightBytes = 1 << 17, kPanelBytes = 1 << 18;

  Index task_outputs(Index unit) const { return divide_up(kWeightBytes, inputs * sizeof(T) * unit) * unit; }

  // Memory sets the pace, and inputs lie along the vectors. A core reads sooner in several streams than in one, so the
  // rows that it takes together lie far apart.
  template <int kTokens, int kRows>
  void few() const {
    Index size = task_outputs(kRows);
    Team::get().run(divide_up(outputs, size), tokens * inputs * outputs, [&](Index task) {
      Index start = task * size, end = std::min(start + size, outputs), apart = divide_up(end - start, kRows);
      for (Index first = start; first < start + apart; first++) {
        const T* rows[kRows];
        UNROLLED for (int j = 0; j < kRows; j++) rows[j] = weight + std::min(first + j * apart, end - 1) * inputs;
        in_parts<kTokens>(tokens, [&](auto count, Index token) {
          float dots[count * kRows];
          // Each pass fetches its share of the next rows, so that memory works while the later ones compute.
          Index ahead = inputs + token * inputs / tokens, pace = 256 * count / tokens;
          inner<count, kRows>(dots, x + token * inputs, rows, inputs, [&](Index k) {
            if constexpr (kTokens > 2) {
              UNROLLED for (const T* row : rows) __builtin_prefetch(row + ahead + (k * pace >> 8));
            }
          });
          UNROLLED for (int n = 0; n < count * kRows; n++) {
            if (Index row = first + n % kRows * apart; row < end) out[(token + n / kRows) * outputs + row] = dots[n];
          }
        });
      }
    });
  }

  // Arithmetic does, and tokens lie along the vectors. So it is x that is rearranged, and never the weight.
  void many() const {
    Index count = divide_up(tokens, kWide), size = task_outputs(kTall);
    Team::get().run(count, 16 * tokens * inputs, [&](Index panel) { transpose(panel); });
    Index groups = divide_up(count, std::max<Index>(kPanelBytes / (4 * kWide * inputs), 2));
    // A large weight is taken in bands, each of which serves all the tokens while the shared cache has it.
    constexpr Index kBand = 32;
    Team::get().run(divide_up(outputs, size * kBand) * kBand * groups, tokens * inputs * outputs, [&](Index task) {
      Index group = task / kBand % groups, start = (task / (kBand * groups) * kBand + task % kBand) * size;
      for (Index first = start; first < std::min(start + size, outputs); first += kTall) {
        multiply(first, count * group / groups, count * (group + 1) / groups);
      }
    });
  }

  void transpose(Index panel) const {
    float* to = panels + panel * kWide * inputs;
    const float* rows[kWide];
    for (int lane = 0; lane < kWide; lane++) rows[lane] = x + std::min(panel * kWide + lane, tokens - 1) * inputs;
    for (Index k = 0; k < inputs; k++) {
      UNROLLED for (int lane = 0; lane < kWide; lane++)* to++ = rows[lane][k];
    }
  }

  // kTall outputs from `first` on, for the tokens of some panels. The next rows are fetched meanwhile.
  void multiply(Index first, Index panel, Index end) const {
    Index rows = std::min<Index>(kTall, outputs - first);
    const float* wide = reinterpret_cast<const float*>(weight + first * inputs);
    if (!std::is_same_v<T, float> || rows < kTall) {
      float* room = scratch(kTall * inputs + kLanes);
      widen(room, weight + first * inputs, rows * inputs);
      wide = room;
    }
    const char* next = reinterpret_cast<const char*>(weight + (first + rows) * inputs);
    Index step = divide_up(kTall * inputs * sizeof(T), std::max<Index>((end - panel) * (inputs / 2), 1));
    for (; panel < end; panel++) {
      Floats sums[kTall][2] = {};
      outer(sums, wide, inputs, 1, panels + panel * kWide * inputs, inputs, [&] { __builtin_prefetch(next += step); });
      float tile[kTall][kWide];
      UNROLLED for (int i = 0; i < kTall; i++) store(tile[i], sums[i][0]), store(tile[i] + kLanes, sums[i][1]);
      for (Index lane = 0; lane < std::min<Index>(kWide, tokens - panel * kWide); lane++) {
        float* to = out + (panel * kWide + lane) * outputs + first;
        UNROLLED for (int i = 0; i < kTall; i++) if (i < rows) to[i] = tile[i][lane];
      }
    }
  }
};
