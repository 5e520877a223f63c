// What Python settles once for a problem. ../plans.py mirrors these structures field by field.
#pragma once

#include <stdint.h>

enum Type : int32_t { kFloat32, kBfloat16, kFloat16, kInt8, kE4m3, kE5m2, kE4m3Fnuz, kE5m2Fnuz };

enum Status : int32_t { kDone, kOutOfMemory, kOutOfRange };

enum Activation : int32_t { kSilu, kGeluTanh, kGelu, kQuickGelu };

// How one row of floats becomes codes.
struct Quantizer {
  int64_t columns;
  int64_t group;            // columns that share a scale
  int64_t block_rows;       // rows that share a scale; 1 if it is computed
  int64_t rotated_columns;  // the leading ones, in runs of 64
  Type format;              // a float type leaves the row unscaled
  int32_t mantissa_bits, exponent_bias;
  int32_t computes_scale;
  float qmax, lowest, highest;
};

// The scales of a matrix: one for each block, row-major.
struct Blocks {
  int64_t rows, columns;  // of one block
  int64_t per_row;
};

struct LinearPlan {
  int64_t m, n, k;
  int64_t segment;  // no scale changes within a run of this many columns; a multiple of 4
  Blocks x_blocks, w_blocks;
  Type x_type, w_type, bias_type, out_type;
  const Quantizer* quantizer;  // null unless the call quantizes x itself
  const float* x_values;       // [256], of each FP8 code of x; null if x is not FP8
  const uint8_t* w_bfloat16;   // [2][128]: each weight magnitude's low bytes, then its high ones
};

struct NormPlan {
  Quantizer quantizer;
  int64_t rows;
  Type type, weight_type, smooth_type;
};

struct LayerNormPlan {
  Quantizer quantizer;
  int64_t rows, modulated_rows;
  Type type, x_gain_type, weight_type, bias_type, stretch_type, shift_type;
  int32_t carries_normalized;
};

// As in problem.py's RotaryProblem and Heads.
struct RotaryPlan {
  int64_t batch, tokens, rotary_size, angle_batch, angle_width;
  int64_t query_heads, key_heads, head_size, query_stride, key_start, value_start, width;
  float norm_eps, norm_weight_offset;
  int32_t pairs_neighbours, normalizes_values;
  Type type, angle_type;
};

struct AttendPlan {
  RotaryPlan rotary;
  int64_t page_tokens, window;
  float scale, softcap;  // a softcap of 0 is none
  Type sinks_type;
  int32_t quantized;  // the pages hold INT8 codes
  Quantizer key_quantizer;
};

// In elements. The last axis is contiguous.
struct Strides {
  int64_t sequence, head, token;
};

// As in problem.py's PromptProblem.
struct PromptPlan {
  int64_t batch, query_heads, key_heads, tokens, keys, head_size;
  Strides query_strides, key_strides, value_strides, mask_strides;
  float scale, softcap;  // a softcap of 0 is none
  int32_t is_causal;
  Type type, bias_type, sinks_type;
};

// As in problem.py's DeltaProblem and DeltaHeads.
struct DeltaPlan {
  int64_t batch, key_heads, group, key_size, value_size, width, taps;
  int64_t starts[6], strides[6];
  float norm_eps;
  Type type, taps_type, log_rate_type, time_bias_type, gain_type, history_type;
};
