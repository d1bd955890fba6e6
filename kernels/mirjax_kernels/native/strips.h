// The order in which a quantised matrix lies on a CPU, and how its codes are read. `quantized/native.py` writes it.
//
// A strip is 16 outputs for all inputs, so that a core reads one stream. It is a run of lines, each with one lane for
// every output. An int8 lane has 4 inputs, as a dot product of bytes takes them. An int4 lane has 4 in its low nibbles
// and the next 4 in its high ones. An fp8 lane has one. Scales and zero points are [strips, groups, 16].
#pragma once

#include "integers.h"

constexpr int kStrip = 16;

struct Int4Pair {
  uint8_t bits;
};

// Some lanes of the lines that hold `kInputs` inputs. `vector(i)` is input i's codes, less their zero points.
template <class T>
struct Lanes {
  static constexpr int kBits = std::is_same_v<T, Int4Pair> ? 4 : 8;
  static constexpr int kInputs = 32 / kBits, kLaneBytes = 4, kBytes = kStrip * kLaneBytes;
  // The zero point of a matrix that has none of its own.
  static constexpr int kZero = kBits == 4 ? 8 : 0;
  Words codes;
  Floats zeros;

  INLINE Lanes(const char* from, Floats zero_points) {
    codes = Words(in_register(bits_at<Floats>(from))) ^ (kBits == 8 ? 0x80808080 : 0);
    zeros = kBits == 8 ? zero_points + 128 : zero_points;
  }

  // A code is left where it lies, in the fraction of a float whose last bit of it is worth 1.
  INLINE Floats vector(int i) const {
    int shift = 8 * (i % 4) + 4 * (i / 4), place = shift % 16;
    uint32_t base = (127 + 23 - place) << 23;
    Words bits = (codes >> (shift - place) & ((1u << kBits) - 1) << place) | base;
    return Floats(bits) - (zeros + bits_at<float>(&base));
  }
};

template <>
struct Lanes<Float8> {
  static constexpr int kInputs = 4, kLaneBytes = 1, kBytes = kInputs * kStrip, kZero = 0;
  const Float8* codes;

  INLINE Lanes(const char* from, Floats) : codes(reinterpret_cast<const Float8*>(from)) {}
  INLINE Floats vector(int i) const { return load(codes + i * kStrip); }
};

// Codes that are unpacked already: two vectors for each input.
template <>
struct Lanes<float> {
  static constexpr int kInputs = 4, kBytes = kInputs * kWide * sizeof(float), kZero = 0;
  const float* values;

  INLINE Lanes(const char* from, Floats) : values(reinterpret_cast<const float*>(from)) {}
  INLINE Floats vector(int i) const { return load(values + i * kWide); }
};

// A stack of matrices, whose inputs are whole blocks.
struct Strips {
  const char* codes;
  const char* scales;
  const int8_t* zeros;  // Or null.
  bool bfloat16_scales;
  Index strips, strip_bytes, groups, group_blocks;

  // Integer products then take the weight's scale once, after their last block.
  bool scaled_last() const { return groups == 1 && !zeros; }

  INLINE Floats scales_at(Index at) const {
    return bfloat16_scales ? load(reinterpret_cast<const BFloat16*>(scales) + at)
                           : load(reinterpret_cast<const float*>(scales) + at);
  }
};

// Some vectors of one matrix's outputs: the first output of each, and where its codes and its scales begin.
template <int kVectors>
struct Columns {
  Index first[kVectors];
  const char* codes[kVectors];
  Index scales[kVectors];

  // Those from `start` on, where each further strip begins `apart` outputs after the one before. A vector past the last
  // strip reads that one.
  template <class T>
  static INLINE Columns at(const Strips& weight, Index matrix, Index start, Index apart) {
    Columns columns;
    UNROLLED for (int v = 0; v < kVectors; v++) {
      Index first = columns.first[v] = start + v * kLanes / kStrip * apart + v * kLanes % kStrip;
      Index strip = matrix * weight.strips + std::min(first / kStrip, weight.strips - 1), lane = first % kStrip;
      columns.codes[v] = weight.codes + strip * weight.strip_bytes + lane * Lanes<T>::kLaneBytes;
      columns.scales[v] = strip * weight.groups * kStrip + lane;
    }
    return columns;
  }
};
