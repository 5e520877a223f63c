// One product for each expert that has rows. Each of them already uses every thread.
#pragma once

#include "linear_float.h"
#ifdef __ARM_FEATURE_DOTPROD
#include "linear_int8_arm.h"
#else
#include "linear_int8.h"
#endif

namespace {

template <class T>
INLINE const T* offset_unless_null(const T* first, int64_t index) {
  return first ? first + index : nullptr;
}

// `plan` counts all of x's rows, and describes the weight of one expert.
Status grouped_linear(Team& team, const LinearPlan* plan, int32_t is_integer, int64_t experts,
                      const int32_t* offsets, const void* x, const float* x_scale,
                      const int32_t* x_zero_point, const uint8_t* w, const float* w_scale,
                      const int32_t* w_sums, const void* bias, void* out) {
  const Blocks &x_blocks = plan->x_blocks, &w_blocks = plan->w_blocks;
  const int64_t codes = round_up(plan->n, kPanel) * round_up(plan->k, kStep);
  const int64_t scales = ceil_div(plan->n, w_blocks.rows) * w_blocks.per_row;
  int64_t row = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const int64_t end = min<int64_t>(offsets[expert], plan->m); row < end;) {
      // A product counts x's blocks from its first row, so it stops where one of several rows does.
      const int64_t block = row / x_blocks.rows, first_scale = block * x_blocks.per_row;
      LinearPlan own = *plan;
      own.m = (x_blocks.rows == 1 ? end : min(end, (block + 1) * x_blocks.rows)) - row;
      const Status status = (is_integer ? linear_int8 : linear_float)(
          team, &own, element(x, own.x_type, row * own.k), offset_unless_null(x_scale, first_scale),
          offset_unless_null(x_zero_point, first_scale), w + expert * codes,
          w_scale + expert * scales, offset_unless_null(w_sums, expert * own.n), bias,
          element(out, own.out_type, row * own.n));
      if (status) return status;
      row += own.m;
    }
  }
  const int64_t left = (plan->m - row) * plan->n * size_of(plan->out_type);
  memset(element(out, plan->out_type, row * plan->n), 0, left);
  return kDone;
}

}  // namespace
