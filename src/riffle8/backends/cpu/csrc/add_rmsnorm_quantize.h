// Residual addition, RMS normalization and quantizing, a row at a time.
#pragma once

#include "quantize.h"

namespace {

// The mean of x or of its square, over a row that `widen_row` has padded with zeros.
template <bool Squares>
INLINE float mean_of(const float* x, int64_t columns) {
  constexpr int64_t kRun = 64 * kLanes;  // float32 would lose the small terms of a long row
  double total = 0;
  for (int64_t start = 0; start < columns; start += kRun) {
    F32 sums = {};
    for (int64_t i = start; i < min(start + kRun, columns); i += kLanes) {
      const F32 some = load<F32>(x + i);
      sums = Squares ? multiply_add(some, some, sums) : sums + some;
    }
    total += sum_lanes(sums);
  }
  return total / columns;
}

INLINE float inverse_rms(const float* x, int64_t columns, float eps) {
  return 1.0f / __builtin_sqrtf(mean_of<true>(x, columns) + eps);
}

// Adds `residual` to the row x, and rounds the sum to its type. `total` gets that, unless null.
INLINE void add_row(float* x, int64_t columns, Type type, const void* residual, void* total) {
  for (int64_t i = 0; i < columns; i += kLanes) {
    const F32 sum = load<F32>(x + i) + load_floats(element(residual, type, i), type, columns - i);
    if (total) store_floats(element(total, type, i), type, sum, columns - i);
    store(x + i, round_to(type, sum));
  }
}

INLINE void multiply_row(float* x, int64_t columns, const void* factors, Type type) {
  for (int64_t i = 0; i < columns; i += kLanes)
    store(x + i, load<F32>(x + i) * load_floats(element(factors, type, i), type, columns - i));
}

NOINLINE void normalize_row(float* x, int64_t columns, const void* weight, Type weight_type,
                            float eps, float weight_offset) {
  const float factor = inverse_rms(x, columns, eps);
  for (int64_t i = 0; i < columns; i += kLanes) {
    const F32 gain = load_floats(element(weight, weight_type, i), weight_type, columns - i);
    store(x + i, load<F32>(x + i) * factor * (gain + weight_offset));
  }
}

// residual and total are null together, and smooth may be.
Status add_rmsnorm_quantize(Team& team, const NormPlan* plan, const void* x, const void* residual,
                            const void* weight, const void* smooth, void* total, uint8_t* codes,
                            float* scale, float eps, float weight_offset, float amax_limit) {
  const int64_t columns = plan->quantizer.columns;
  const Type type = plan->type, smooth_type = plan->smooth_type;
  const auto produce = [=](int64_t row, float* values) {
    const int64_t at = row * columns;
    widen_row(element(x, type, at), type, columns, values);
    if (residual)
      add_row(values, columns, type, element(residual, type, at), element(total, type, at));
    normalize_row(values, columns, weight, plan->weight_type, eps, weight_offset);
    if (smooth) multiply_row(values, columns, smooth, smooth_type);
  };
  return quantize_rows(team, plan->quantizer, plan->rows, codes, scale, nullptr, amax_limit,
                       produce);
}

}  // namespace
