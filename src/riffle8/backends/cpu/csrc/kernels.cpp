// Every kernel. This file is compiled once for each instruction set in ../build.py.
#include "add_layernorm_quantize.h"
#include "add_rmsnorm_quantize.h"
#include "attend.h"
#include "experts.h"
#include "gated_delta.h"
#include "grouped_linear.h"
#include "linear_16bit.h"
#include "linear_float.h"
#include "prompt_attention.h"
#include "quantize.h"
#include "recording.h"
#include "rotary.h"
#include "silu_mul_quantize.h"

// A function is exported as a pointer named riffle8_<name>_<instruction set>.
#define JOIN(name, isa) riffle8_##name##_##isa
#define NAME(name, isa) JOIN(name, isa)
#define EXPORT(name, function) \
  extern "C" __attribute__((visibility("default"))) const auto NAME(name, RIFFLE8_ISA) = &function
#define EXPORT_KERNEL(kernel)            \
  EXPORT(kernel, Entry<kernel>::direct); \
  EXPORT(recorded_##kernel, Entry<kernel>::recorded)

EXPORT_KERNEL(add_layernorm_quantize);
EXPORT_KERNEL(add_rmsnorm_quantize);
EXPORT_KERNEL(attend);
EXPORT_KERNEL(combine);
EXPORT_KERNEL(gated_delta);
EXPORT_KERNEL(grouped_linear);
EXPORT_KERNEL(linear_16bit);
EXPORT_KERNEL(linear_float);
EXPORT_KERNEL(linear_int8);
EXPORT_KERNEL(prompt_attention);
EXPORT_KERNEL(quantize);
EXPORT_KERNEL(rotary);
EXPORT_KERNEL(route);
EXPORT_KERNEL(scatter_quantize);
EXPORT_KERNEL(silu_mul_quantize);
EXPORT_KERNEL(sort_choices);
EXPORT(replay, Entry<replay>::direct);
