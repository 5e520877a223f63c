// Residual addition, layer normalization and quantizing, a row at a time.
#pragma once

#include "add_rmsnorm_quantize.h"

namespace {

// x_gain, residual, bias and carried may be null.
Status add_layernorm_quantize(Team& team, const LayerNormPlan* plan, const void* x,
                              const void* x_gain, const void* residual, const void* weight,
                              const void* bias, void* carried, uint8_t* codes, float* scale,
                              float eps, float amax_limit) {
  const int64_t columns = plan->quantizer.columns;
  const Type type = plan->type;
  const bool carries_normalized = plan->carries_normalized;
  const auto produce = [=](int64_t row, float* values) {
    const int64_t at = row * columns;
    void* own = carried ? element(carried, type, at) : nullptr;
    widen_row(element(x, type, at), type, columns, values);
    if (x_gain) multiply_row(values, columns, x_gain, type);
    if (residual)
      add_row(values, columns, type, element(residual, type, at),
              carries_normalized ? nullptr : own);

    const float mean = mean_of<false>(values, columns);
    for (int64_t i = 0; i < columns; i += kLanes) store(values + i, load<F32>(values + i) - mean);
    store(values + columns, F32{});
    const float factor = inverse_rms(values, columns, eps);
    for (int64_t i = 0; i < columns; i += kLanes) {
      const F32 gain = load_floats(element(weight, type, i), type, columns - i);
      const F32 shift = bias ? load_floats(element(bias, type, i), type, columns - i) : F32{};
      const F32 y = multiply_add(load<F32>(values + i) * factor, gain, shift);
      store(values + i, y);
      if (carries_normalized) store_floats(element(own, type, i), type, y, columns - i);
    }
  };
  return quantize_rows(team, plan->quantizer, plan->rows, codes, scale, nullptr, amax_limit,
                       produce);
}

}  // namespace
