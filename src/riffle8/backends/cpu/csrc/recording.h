// Running kernel calls that ../recording.py has written down, without returning to Python.
#pragma once

#include "plans.h"
#include "simd.h"

namespace {

// An argument of any type, in the low bytes.
struct Word {
  uint64_t bits;

  template <class T>
  INLINE operator T() const {
    return load<T>(&bits);
  }
};

struct Call {
  Status (*kernel)(const Word* arguments, int32_t threads);
  Word arguments[15];  // all but the thread count, which every kernel takes last
};

template <class... Parameters>
constexpr size_t parameter_count(Status (*)(Parameters...)) {
  return sizeof...(Parameters);
}

template <auto Kernel, class... Words>
Status call_with_words(const Word* next, int32_t threads, Words... taken) {
  if constexpr (sizeof...(Words) + 1 == parameter_count(Kernel)) {
    static_assert(sizeof...(Words) * sizeof(Word) <= sizeof(Call::arguments));
    return Kernel(taken..., threads);
  } else {
    return call_with_words<Kernel>(next + 1, threads, taken..., *next);
  }
}

template <auto Kernel>
Status recorded(const Word* arguments, int32_t threads) {
  return call_with_words<Kernel>(arguments, threads);
}

Status replay(const Call* calls, int64_t count, int32_t threads) {
  for (const Call* call = calls; call != calls + count; ++call) {
    if (const Status status = call->kernel(call->arguments, threads)) return status;
  }
  return kDone;
}

}  // namespace
