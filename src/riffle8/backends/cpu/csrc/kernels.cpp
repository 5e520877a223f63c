// Every kernel. This file is compiled once for each instruction set in ../build.py.
#include "linear_float.h"
#include "linear_int8.h"
#include "quantize.h"
