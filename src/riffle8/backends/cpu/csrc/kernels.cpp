// Every kernel. This file is compiled once for each instruction set in ../build.py.
#include "add_rmsnorm_quantize.h"
#include "linear_float.h"
#include "linear_int8.h"
#include "quantize.h"
#include "rotary.h"
#include "silu_mul_quantize.h"

// A kernel is exported as a pointer named riffle8_<kernel>_<instruction set>.
#define JOIN(kernel, isa) riffle8_##kernel##_##isa
#define NAME(kernel, isa) JOIN(kernel, isa)
#define EXPORT(kernel) \
  extern "C" __attribute__((visibility("default"))) const auto NAME(kernel, RIFFLE8_ISA) = &kernel

EXPORT(add_rmsnorm_quantize);
EXPORT(linear_float);
EXPORT(linear_int8);
EXPORT(quantize);
EXPORT(rotary);
EXPORT(silu_mul_quantize);
