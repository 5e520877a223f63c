// Floats times a 16-bit weight in the plain layout, summed in float32.
//
// Such a weight cannot be reordered, as a head may be tied to the embedding. Memory bounds a few
// rows: each thread reads one unbroken stream of weight rows, and asks for it well ahead. More rows
// go to the float product, which transposes a slab at a time.
#pragma once

#include "linear_float.h"

namespace {

constexpr int kMostDottedRows = 4;

template <Type W>
struct Dots {
  const float* x;  // rows padded with zeros, x_stride apart
  int64_t x_stride;
  const void* w;  // one row
  int64_t k;
  float* totals;  // kPanel apart

  template <int R>
  INLINE void run() const {
    constexpr int V = R <= 2 ? 4 : 2;  // enough sums in flight to hide each one's latency
    F32 sums[R][V];
    UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = F32{};
    const auto add = [&](int v, int64_t i, F32 weights) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < R; ++r) sums[r][v] =
          multiply_add(weights, load<F32>(x + r * x_stride + i), sums[r][v]);
    };
    int64_t i = 0;
    while (i + V * kLanes <= k) {
      UNROLL for (int v = 0; v < V; ++v, i += kLanes) {
        if (v * sizeof(Words) % kCacheLine == 0) prefetch(element(w, W, i), kPrefetchBytes);
        add(v, i, load_floats(element(w, W, i), W));
      }
    }
    for (; i < k; i += kLanes) add(0, i, load_floats(element(w, W, i), W, k - i));

    UNROLL for (int r = 0; r < R; ++r) {
      F32 sum = sums[r][0];
      UNROLL for (int v = 1; v < V; ++v) sum += sums[r][v];
      totals[r * kPanel] = sum_lanes(sum);
    }
  }
};

// The output's columns from `first` on, kPanel of them at most.
template <Type W>
NOINLINE void multiply_rows(const LinearPlan& plan, const Arrays<float>& x, const void* w,
                            const void* bias, void* out, int64_t first) {
  const int64_t columns = min<int64_t>(kPanel, plan.n - first);
  alignas(kCacheLine) float totals[kMostDottedRows * kPanel] = {};
  for (int64_t i = 0; i < columns; ++i) {
    const void* weights = element(w, W, (first + i) * plan.k);
    with_count<kMostDottedRows>(plan.m, Dots<W>{x[0], x.stride(), weights, plan.k, totals + i});
  }
  for (int64_t i = 0; i < columns; i += kLanes) {
    const Type type = plan.bias_type;
    const F32 added = bias ? load_floats(element(bias, type, first + i), type, columns - i) : F32{};
    for (int64_t row = 0; row < plan.m; ++row)
      store_floats(element(out, plan.out_type, row * plan.n + first + i), plan.out_type,
                   load<F32>(totals + row * kPanel + i) + added, columns - i);
  }
}

template <Type W>
Status multiply_halves(Team& team, const LinearPlan& p, const void* x, const uint8_t* w,
                       const void* bias, void* out) {
  if (p.m > kMostDottedRows) {
    const Operands operands = {x, nullptr, nullptr, w, nullptr, nullptr, bias, out};
    return Product::run(FloatProduct<Float32Pairs<W>>(team, p, operands));
  }
  const Arrays<float> floats(p.m, padded_row(p.k));
  if (!floats) return kOutOfMemory;
  for (int64_t row = 0; row < p.m; ++row)
    widen_row(element(x, p.x_type, row * p.k), p.x_type, p.k, floats[row]);
  const int threads = team.threads_for(p.m * p.n * p.k, kProductsWorthWaking);
  team.share(threads, ceil_div(p.n, kPanel), [&](int64_t panel, int) {
    multiply_rows<W>(p, floats, w, bias, out, panel * kPanel);
  });
  return kDone;
}

Status linear_16bit(Team& team, const LinearPlan* plan, const void* x, const uint8_t* w,
                    const void* bias, void* out) {
  const auto run =
      plan->w_type == kBfloat16 ? multiply_halves<kBfloat16> : multiply_halves<kFloat16>;
  return run(team, *plan, x, w, bias, out);
}

}  // namespace
