// Threads and their working memory. The threads are OpenMP's, which torch has already started.
#pragma once

#include <sched.h>
#include <stdlib.h>

#include "openmp.h"
#include "simd.h"

namespace {

// The caller leads: it runs a kernel's serial code, and posts each loop for all to take runs of.
// There is no barrier, so a thread that the system has put aside holds up only the run that it
// took.
class Team {
 public:
  explicit Team(int size) : size_(riffle8_openmp.parallel ? size : 1) {}

  // All threads or one, never some: libgomp ends the threads that a smaller team leaves out.
  int threads_for(int64_t work, int64_t worth_waking) const {
    return work < (is_held_ ? worth_waking / 8 : worth_waking) ? 1 : size_;  // held, they are awake
  }

  // Calls `each(index, thread)` for every index below `count`. Long runs of indices come first,
  // which keeps memory streaming, and short last ones even out unequal cores.
  template <class Each>
  void share(int threads, int64_t count, const Each& each, int64_t longest_run = INT64_MAX) {
    const auto run = [](const void* function, int64_t first, int64_t end, int thread) {
      for (int64_t index = first; index < end; ++index)
        (*static_cast<const Each*>(function))(index, thread);
    };
    if (threads == 1 || count <= 1) return run(&each, 0, count, 0);
    hold([&] { lead({run, &each, count}, longest_run); });
  }

  // Runs `work` on this thread, within one parallel region for all the loops that it shares.
  template <class Work>
  void hold(const Work& work) {
    if (is_held_ || size_ == 1) return work();
    struct Region {
      Team& team;
      const Work& work;
    } region = {*this, work};
    const auto enter = [](void* data) {
      const Region& region = *static_cast<Region*>(data);
      if (const int thread = riffle8_openmp.thread_number()) return region.team.follow(thread);
      region.work();
      __atomic_store_n(&region.team.is_held_, false, __ATOMIC_RELAXED);
    };
    is_held_ = true;
    riffle8_openmp.parallel(enter, &region, size_, 0);
  }

 private:
  struct Loop {
    void (*run)(const void* function, int64_t first, int64_t end, int thread);
    const void* function;
    int64_t count;
  };

  NOINLINE void lead(const Loop& loop, int64_t longest_run) {
    loop_ = loop;
    __atomic_store_n(&longest_run_, longest_run, __ATOMIC_RELAXED);
    __atomic_store_n(&unfinished_, loop.count, __ATOMIC_RELAXED);
    __atomic_store_n(&untaken_, loop.count, __ATOMIC_RELEASE);
    take_runs(0);
    for (int64_t tries = 0; __atomic_load_n(&unfinished_, __ATOMIC_ACQUIRE); ++tries) pause(tries);
  }

  NOINLINE void follow(int thread) {
    for (int64_t tries = 0; __atomic_load_n(&is_held_, __ATOMIC_RELAXED); ++tries) {
      if (take_runs(thread)) tries = 0;
      pause(tries);
    }
  }

  // loop_ is read only with a run in hand, as the leader cannot post another before that is done.
  bool take_runs(int thread) {
    int64_t done = 0, left = __atomic_load_n(&untaken_, __ATOMIC_ACQUIRE);
    while (left) {
      const int64_t run =
          min(ceil_div(left, 2 * size_), __atomic_load_n(&longest_run_, __ATOMIC_RELAXED));
      if (!__atomic_compare_exchange_n(&untaken_, &left, left - run, true, __ATOMIC_ACQUIRE,
                                       __ATOMIC_ACQUIRE))
        continue;
      loop_.run(loop_.function, loop_.count - left, loop_.count - left + run, thread);
      done += run, left -= run;
    }
    if (done) __atomic_fetch_sub(&unfinished_, done, __ATOMIC_RELEASE);
    return done;
  }

  // After about 100 microseconds, whoever is awaited may be waiting for this very core.
  static INLINE void pause(int64_t tries) {
    if (tries > 2048) return (void)sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }

  // One cache line, which a single transfer takes to another core.
  alignas(kCacheLine) Loop loop_ = {};
  int64_t longest_run_ = 0, untaken_ = 0, unfinished_ = 0;
  const int size_;
  bool is_held_ = false;
};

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
