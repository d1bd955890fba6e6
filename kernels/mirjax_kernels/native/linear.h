// out = x @ weight.T, in float32. The weight is read once, where it lies, and widened on the way.
#pragma once

#include "panels.h"
#include "threads.h"

template <class T>
struct Linear {
  const float* x;
  const T* weight;
  float* out;
  float* room;  // For x, with its tokens padded to kWide.
  Index tokens, inputs, outputs;

  // The shape alone picks the order of the sums, so no row's bits depend on another row.
  void run() {
    Index padded = tokens;
    tokens = skip_padding(x, out, padded, inputs, outputs);
    if (!tokens) return;
    if (padded > kFew) return many(panels::form_for(padded, inputs));
    // Three tokens are multiplied as four, which leaves less to compile.
    if (tokens == 3) std::fill_n(std::copy_n(x, 3 * inputs, room), inputs, 0.f), x = room;
    tokens == 1 ? few<1, 8>() : tokens == 2 ? few<2, 4>() : few<kFew, kRoomy ? 6 : 3>();
  }

 private:
  static constexpr int kFew = 4;

  // The outputs, in whole units, whose rows of the weight take about so many bytes.
  Index outputs_in(Index bytes, Index unit) const { return divide_up(bytes, inputs * sizeof(T) * unit) * unit; }

  // Memory sets the pace, and inputs lie along the vectors. A core reads sooner in several streams than in one, so the
  // rows that it takes together lie far apart.
  template <int kTokens, int kRows>
  void few() const {
    constexpr Index kTaskBytes = 1 << 17;
    Index size = outputs_in(kTaskBytes, kRows);
    Team::get().run(divide_up(outputs, size), tokens * inputs * outputs, [&](Index task) {
      Index start = task * size, end = std::min(start + size, outputs), apart = divide_up(end - start, kRows);
      for (Index first = start; first < start + apart; first++) {
        const T* rows[kRows];
        UNROLLED for (int j = 0; j < kRows; j++) rows[j] = weight + std::min(first + j * apart, end - 1) * inputs;
        float dots[kTokens * kRows];
        inner<kTokens, kRows>(dots, x, rows, inputs, [&](Index k) {
          if constexpr (kTokens > 2) {
            UNROLLED for (const T* row : rows) __builtin_prefetch(row + inputs + k);
          }
        });
        for (Index token = 0; token < tokens; token++) {
          const float* dot = dots + token * kRows;
          for (Index row = first; row < end; row += apart) out[token * outputs + row] = *dot++;
        }
      }
    });
  }

  // Arithmetic does, and tokens lie along the vectors. So it is x that is rearranged, and never the weight.
  void many(const panels::Form& form) const {
    // A group of panels stays in a core's own cache. A band of the weight stays in the shared one, until it has served
    // every group.
    constexpr Index kTaskBytes = 1 << 16, kGroupBytes = 1 << 18, kBandBytes = 1 << 21;
    panels::Call call{x, room, out, tokens, inputs, outputs};
    Index count = divide_up(tokens, form.tokens), size = outputs_in(kTaskBytes, kTall);
    Team::get().run(count, 4 * tokens * inputs, [&](Index panel) { form.pack(call, panel); });
    Index groups = divide_up(count, std::max<Index>(kGroupBytes / (4 * kWide * inputs), 2));
    Index bands = divide_up(outputs, outputs_in(kBandBytes, size)), band = divide_up(outputs, bands * size);
    Team::get().run(bands * groups * band, tokens * inputs * outputs, [&](Index task) {
      Index group = task / band % groups, start = (task / (band * groups) * band + task % band) * size;
      for (Index first = start; first < std::min(start + size, outputs); first += kTall) {
        form.multiply(call, rows_from(first), count * group / groups, count * (group + 1) / groups);
      }
    });
  }

  panels::Rows rows_from(Index first) const {
    Index count = std::min<Index>(kTall, outputs - first);
    const T* own = weight + first * inputs;
    const float* values = reinterpret_cast<const float*>(own);
    if (!std::is_same_v<T, float> || count < kTall) {
      float* wide = scratch(kTall * inputs + kLanes);
      widen(wide, own, count * inputs);
      values = wide;
    }
    Index bytes = kTall * inputs * sizeof(T);
    return {values, first, count, reinterpret_cast<const char*>(own) + bytes, bytes};
  }
};
