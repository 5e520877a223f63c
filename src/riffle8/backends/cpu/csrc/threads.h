// Threads and their working memory. The threads are OpenMP's, which torch has already started.
#pragma once

#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "simd.h"

namespace {

INLINE int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// All threads or one, never some: libgomp ends the threads that a smaller team leaves out.
INLINE int threads_for(int64_t work, int64_t worth_waking, int threads) {
  return work < worth_waking ? 1 : threads;
}

// Equally long arrays that belong to one call. Each starts on a cache line of its own.
template <class T>
class Arrays {
 public:
  Arrays(int64_t count, int64_t length)
      : stride_(round_up(length * sizeof(T), kCacheLine)),
        memory_(static_cast<char*>(malloc(count * stride_ + kCacheLine))) {}
  Arrays(const Arrays&) = delete;
  ~Arrays() { free(memory_); }

  explicit operator bool() const { return memory_ != nullptr; }

  int64_t stride() const { return stride_ / sizeof(T); }

  T* operator[](int64_t index) const {
    const int64_t to_line = -reinterpret_cast<uintptr_t>(memory_) % kCacheLine;
    return reinterpret_cast<T*>(memory_ + to_line + index * stride_);
  }

 private:
  const int64_t stride_;
  char* const memory_;
};

}  // namespace
