// Residual addition, RMS normalization and quantizing, a row at a time.
#pragma once

#include "quantize.h"

namespace {

// 1 / sqrt(mean(x^2) + eps), of a row that `widen_row` has padded with zeros.
INLINE float inverse_rms(const float* x, int64_t columns, float eps) {
  constexpr int64_t kRun = 64 * kLanes;  // float32 would lose the small terms of a long row
  double total = 0;
  for (int64_t start = 0; start < columns; start += kRun) {
    F32 sums = {};
    for (int64_t i = start; i < min(start + kRun, columns); i += kLanes)
      sums = multiply_add(load<F32>(x + i), load<F32>(x + i), sums);
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  }
  return 1.0f / __builtin_sqrtf(float(total / columns) + eps);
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
    widen_row(element(x, type, row * columns), type, columns, values);
    for (int64_t i = 0; residual && i < columns; i += kLanes) {
      const int64_t at = row * columns + i;
      const F32 sum =
          load<F32>(values + i) + load_floats(element(residual, type, at), type, columns - i);
      store_floats(element(total, type, at), type, sum, columns - i);
      store(values + i, round_to(type, sum));
    }
    normalize_row(values, columns, weight, plan->weight_type, eps, weight_offset);
    for (int64_t i = 0; smooth && i < columns; i += kLanes)
      store(values + i, load<F32>(values + i) *
                            load_floats(element(smooth, smooth_type, i), smooth_type, columns - i));
  };
  return quantize_rows(team, plan->quantizer, plan->rows, codes, scale, nullptr, amax_limit,
                       produce);
}

}  // namespace
