// out = x @ weight.T, in float32. The weight is read once, in the order in which it lies, and widened in registers.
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
    while (tokens && is_zero(x + (tokens - 1) * inputs)) tokens--;
    std::fill(out + tokens * outputs, out + padded * outputs, 0.f);
    if (!tokens) return;
    padded >= kWide ? many() : tokens == 1 ? few<1, 8>() : tokens == 2 ? few<2, 4>() : few<4, 3>();
  }

 private:
  // A task's share of the weight, and of x. The second has to stay in a core's own cache.
  static constexpr Index kWeightBytes = 1 << 17, kPanelBytes = 1 << 18, kLeadBytes = 1 << 12;

  bool is_zero(const float* row) const { return std::all_of(row, row + inputs, [](float value) { return !value; }); }

  Index task_outputs(Index unit) const { return divide_up(kWeightBytes, inputs * sizeof(T) * unit) * unit; }

  // Memory sets the pace. A core reads it sooner in several streams that lie apart, so each column has its own.
  template <int kRows, int kColumns>
  void few() const {
    Index size = task_outputs(kColumns);
    Team::get().run(divide_up(outputs, size), tokens * inputs * outputs, [&](Index task) {
      Index start = task * size, count = std::min(size, outputs - start), apart = divide_up(count, kColumns);
      for (Index first = 0; first < apart; first++) {
        in_parts<kRows>(tokens, [&](auto rows, Index token) {
          Ahead none;
          inner<rows, kColumns, 0>(out + token * outputs + start + first, outputs, apart, x + token * inputs,
                                weight + (start + first) * inputs, apart * inputs, divide_up(count - first, apart),
                                inputs, none);
        });
      }
    });
  }

  // Arithmetic does. Tokens lie along the vectors, so it is x that is rearranged, and never the weight.
  void many() const {
    Index count = divide_up(tokens, kWide), size = task_outputs(kTall);
    Team::get().run(count, 16 * tokens * inputs, [&](Index panel) { transpose(panel); });
    Index groups = divide_up(count, std::max<Index>(kPanelBytes / (4 * kWide * inputs), 2));
    Index parts = divide_up(outputs, size);
    // A large weight is taken in bands, each of which serves all the tokens while the shared cache has it.
    constexpr Index kBand = 32;
    Team::get().run(divide_up(parts, kBand) * kBand * groups, tokens * inputs * outputs, [&](Index task) {
      Index group = task / kBand % groups, part = task / (kBand * groups) * kBand + task % kBand;
      for (Index first = part * size; first < std::min((part + 1) * size, outputs); first += kTall) {
        multiply(first, count * group / groups, count * (group + 1) / groups);
      }
    });
  }

  void transpose(Index panel) const {
    float* to = panels + panel * kWide * inputs;
    const float* rows[kWide];
    for (int lane = 0; lane < kWide; lane++) rows[lane] = x + std::min(panel * kWide + lane, tokens - 1) * inputs;
    for (Index k = 0; k < inputs; k++) {
      UNROLLED for (int lane = 0; lane < kWide; lane++) *to++ = rows[lane][k];
    }
  }

  // kTall outputs from `first` on, for the tokens of some panels.
  void multiply(Index first, Index panel, Index end) const {
    Index rows = std::min<Index>(kTall, outputs - first);
    const float* wide = reinterpret_cast<const float*>(weight + first * inputs);
    if (!std::is_same_v<T, float> || rows < kTall) {
      float* room = scratch(kTall * inputs + kLanes);
      widen(room, weight + first * inputs, rows * inputs);
      wide = room;
    }
    Index bytes = kTall * inputs * sizeof(T), turns = std::max<Index>((end - panel) * (inputs / 2), 1);
    Ahead ahead{reinterpret_cast<const char*>(weight + first * inputs) + std::max(bytes, kLeadBytes), divide_up(bytes, turns)};
    for (; panel < end; panel++) {
      Floats sums[kTall][2] = {};
      outer(sums, wide, inputs, 1, panels + panel * kWide * inputs, kWide, inputs, ahead);
      float tile[kTall][kWide];
      UNROLLED for (int i = 0; i < kTall; i++) store(tile[i], sums[i][0]), store(tile[i] + kLanes, sums[i][1]);
      for (Index lane = 0; lane < std::min<Index>(kWide, tokens - panel * kWide); lane++) {
        float* to = out + (panel * kWide + lane) * outputs + first;
        UNROLLED for (int i = 0; i < kTall; i++) if (i < rows) to[i] = tile[i][lane];
      }
    }
  }
};
