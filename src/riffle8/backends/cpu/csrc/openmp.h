// The two functions of OpenMP that the core needs. No build links a runtime: a second one beside
// torch's would have threads of its own, or abort. ../core.py fills in torch's, or leaves nulls.
#pragma once

struct OpenMp {
  void (*parallel)(void (*run)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
};

extern "C" OpenMp riffle8_openmp;
