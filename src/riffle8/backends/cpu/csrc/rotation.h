// Rotating runs of 64, with the sums of ../../../rotation.py in the same order.
#pragma once

#include "simd.h"

namespace {

constexpr int kRotatedRun = 64;

// One round between the lanes that are kDistance apart, and then the farther rounds.
template <int kDistance>
INLINE F32 rotate_lanes(F32 x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    F32 other, sign;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      other[lane] = x[lane ^ kDistance];
      sign[lane] = lane & kDistance ? -1.0f : 1.0f;
    }
    return rotate_lanes<2 * kDistance>(multiply_add(x, sign, other));
  }
}

// In place. `columns` is a multiple of kRotatedRun.
NOINLINE void rotate_runs(float* x, int64_t columns) {
  constexpr int kVectors = kRotatedRun / kLanes;
  for (float* run = x; run < x + columns; run += kRotatedRun) {
    F32 parts[kVectors];
    UNROLL for (int i = 0; i < kVectors; ++i) parts[i] =
        rotate_lanes<1>(load<F32>(run + i * kLanes) * 0.125f);
    UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const F32 a = parts[i], b = parts[i + distance];
        parts[i] = a + b, parts[i + distance] = a - b;
      }
    }
    UNROLL for (int i = 0; i < kVectors; ++i) store(run + i * kLanes, parts[i]);
  }
}

}  // namespace
