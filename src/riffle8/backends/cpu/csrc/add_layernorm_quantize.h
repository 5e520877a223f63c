// Residual addition, layer normalization and quantizing, a row at a time.
#pragma once

#include "add_rmsnorm_quantize.h"

namespace {

// All from x_gain to carried may be null, stretch and shift only together.
Status add_layernorm_quantize(Team& team, const LayerNormPlan* plan, const void* x,
                              const void* x_gain, const void* residual, const void* weight,
                              const void* bias, const void* stretch, const void* shift,
                              void* carried, uint8_t* codes, float* scale, float eps,
                              float amax_limit) {
  const int64_t columns = plan->quantizer.columns;
  const Type type = plan->type, x_gain_type = plan->x_gain_type, weight_type = plan->weight_type;
  const Type bias_type = plan->bias_type, stretch_type = plan->stretch_type;
  const Type shift_type = plan->shift_type;
  const int64_t modulated_rows = plan->modulated_rows;
  const bool carries_normalized = plan->carries_normalized;
  const auto produce = [=](int64_t row, float* values) {
    const int64_t at = row * columns;
    void* own = carried ? element(carried, type, at) : nullptr;
    widen_row(element(x, type, at), type, columns, values);
    if (x_gain) multiply_row(values, columns, x_gain, x_gain_type);
    if (residual)
      add_row(values, columns, type, element(residual, type, at),
              carries_normalized ? nullptr : own);

    const float mean = mean_of<false>(values, columns);
    for (int64_t i = 0; i < columns; i += kLanes) store(values + i, load<F32>(values + i) - mean);
    store(values + columns, F32{});
    const float factor = inverse_rms(values, columns, eps);
    const int64_t modulation = stretch ? row / modulated_rows * columns : 0;
    for (int64_t i = 0; i < columns; i += kLanes) {
      const auto part = [=](const void* vector, Type of, int64_t start = 0) {
        return load_floats(element(vector, of, start + i), of, columns - i);
      };
      const F32 gain = weight ? part(weight, weight_type) : F32{} + 1.0f;
      F32 y =
          multiply_add(load<F32>(values + i) * factor, gain, bias ? part(bias, bias_type) : F32{});
      if (stretch)
        y = multiply_add(y, part(stretch, stretch_type, modulation) + 1.0f,
                         part(shift, shift_type, modulation));
      store(values + i, y);
      if (carries_normalized) store_floats(element(own, type, i), type, y, columns - i);
    }
  };
  return quantize_rows(team, plan->quantizer, plan->rows, codes, scale, nullptr, amax_limit,
                       produce);
}

}  // namespace
