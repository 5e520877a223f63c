// A few queries' attention over one run of cached tokens, read where they lie.
#pragma once

#include "exponential.h"

namespace {

constexpr int kRunTokens = 128;                           // a page holds whole runs
constexpr int kMostMembers = kVectorBytes == 64 ? 4 : 3;  // whose sums fit the registers

// What one query has made of a run. The weighted sum of values is a row elsewhere.
struct Softmax {
  float top, total;
};

struct CachedRun {
  const char *keys, *values;
  const float *key_scales, *value_scales;  // for INT8 codes
  int count;
  uint8_t seen[kRunTokens + kLanes];  // which rows count, then the last again to fill a vector
};

template <Type T>
struct RunAttention {
  const CachedRun& cached;
  int64_t size, stride;  // of a head, and between the rows of `queries` and of `sums`
  float scale, softcap;
  const float *queries, *offsets;  // an offset is added to each product of its query
  Softmax* softmaxes;
  float* sums;

  template <int G>
  NOINLINE void run() const {
    alignas(kCacheLine) float weights[G][kRunTokens];
    for (int t = 0; t < cached.count; t += kLanes) {
      F32 logits[G];
      dots<G, kLanes>(cached.seen + t, logits);
      const F32 key_scales = scales_of(cached.key_scales, t);
      UNROLL for (int g = 0; g < G; ++g) {
        F32 logit = multiply_add(logits[g], key_scales, splat<F32>(offsets[g])) * scale;
        if (softcap) logit = soft_capped(logit, softcap);
        store(weights[g] + t, lane_numbers() < cached.count - t ? logit : -kNoLimit);
      }
    }
    for (int g = 0; g < G; ++g) softmaxes[g] = weigh(weights[g]);
    constexpr int V = 4;
    int64_t i = 0;
    for (; i + V * kLanes <= size; i += V * kLanes) add_values<G, V>(weights, i, V * kLanes);
    for (; i + kLanes <= size; i += kLanes) add_values<G, 1>(weights, i, kLanes);
    if (i < size) add_values<G, 1>(weights, i, size - i);
  }

 private:
  static INLINE F32 widen(const char* row, int64_t i, int64_t count) {
    if constexpr (T == kInt8) return to_float(sign_extend(load_first<Bytes>(row + i, count)));
    return load_floats(element(row, T, i), T, count);
  }

  INLINE F32 scales_of(const float* scales, int first) const {
    F32 lanes = splat<F32>(1.0f);
    for (int lane = 0; T == kInt8 && lane < kLanes; ++lane)
      lanes[lane] = scales[cached.seen[first + lane]];
    return lanes;
  }

  // Each query's products with `Rows` keys, in kLanes / Rows neighbouring lanes that add up to it.
  template <int G, int Rows>
  INLINE void dots(const uint8_t* rows, F32 (&products)[G]) const {
    if constexpr (Rows > 4) {
      F32 halves[2][G];
#pragma GCC unroll 1
      for (int half = 0; half < 2; ++half) dots<G, Rows / 2>(rows + half * Rows / 2, halves[half]);
      UNROLL for (int g = 0; g < G; ++g) products[g] = add_pairs(halves[0][g], halves[1][g]);
    } else {
      F32 parts[G][4];
      UNROLL for (int i = 0; i < 4 * G; ++i) parts[i / 4][i % 4] = F32{};
      const auto add = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < 4; ++r) {
          const F32 key = widen(element(cached.keys, T, rows[r] * size), i, count);
          UNROLL for (int g = 0; g < G; ++g) parts[g][r] =
              multiply_add(load<F32>(queries + g * stride + i), key, parts[g][r]);
        }
      };
      // So that memory is never idle, the values are fetched now, and the next run's keys later.
      const char* values = element(cached.values, T, rows[0] * size);
      int64_t i = 0;
      for (; i + kLanes <= size; i += kLanes) {
        UNROLL for (int line = 0; line < 4 * kLanes * size_of(T); line += kCacheLine)
            prefetch<2>(values, 4 * i * size_of(T) + line);
        add(i, kLanes);
      }
      if (i < size) add(i, size - i);
      UNROLL for (int g = 0; g < G; ++g) products[g] =
          add_pairs(add_pairs(parts[g][0], parts[g][1]), add_pairs(parts[g][2], parts[g][3]));
    }
  }

  // Turns logits into the factors of the values.
  NOINLINE Softmax weigh(float* logits) const {
    F32 tops = splat<F32>(-kNoLimit), totals = {};
    for (int t = 0; t < cached.count; t += kLanes) tops = max(load<F32>(logits + t), tops);
    UNROLL for (int count = kLanes; count > 1; count /= 2) tops =
        max(unzip<1, 0>(tops, tops), unzip<1, 1>(tops, tops));
    for (int t = 0; t < cached.count; t += kLanes) {
      const F32 weight = softmax_weight(load<F32>(logits + t) - softmax_shift(tops));
      totals += weight;
      store(logits + t, weight * scales_of(cached.value_scales, t));
    }
    return {tops[0], sum_lanes(totals)};
  }

  // For `count` elements of the head from `first` on, in V vectors.
  template <int G, int V>
  INLINE void add_values(const float (&weights)[G][kRunTokens], int64_t first,
                         int64_t count) const {
    F32 parts[G][V];
    UNROLL for (int i = 0; i < G * V; ++i) parts[i / V][i % V] = F32{};
    for (int t = 0; t < cached.count; ++t) {
      const int64_t at = cached.seen[t] * size + first;
      UNROLL for (int line = 0; line < V * kLanes * size_of(T); line += kCacheLine)
          prefetch<2>(cached.keys, (at + kRunTokens * size) * size_of(T) + line);
      UNROLL for (int v = 0; v < V; ++v) {
        const F32 value = widen(element(cached.values, T, at), v * kLanes, count - v * kLanes);
        UNROLL for (int g = 0; g < G; ++g) parts[g][v] =
            multiply_add(splat<F32>(weights[g][t]), value, parts[g][v]);
      }
    }
    UNROLL for (int g = 0; g < G; ++g) {
      UNROLL for (int v = 0; v < V; ++v) store(sums + g * stride + first + v * kLanes, parts[g][v]);
    }
  }
};

}  // namespace
