// The two ways into a kernel: a call from Python, and one of those that ../recording.py has written
// down. These run one after another without returning to Python, or letting go of the threads.
#pragma once

#include "plans.h"
#include "threads.h"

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
  Status (*kernel)(Team& team, const Word* arguments);
  Word arguments[15];
};

template <auto Kernel, class Signature = decltype(Kernel)>
struct Entry;

template <auto Kernel, class... Parameters>
struct Entry<Kernel, Status (*)(Team&, Parameters...)> {
  static_assert(sizeof...(Parameters) * sizeof(Word) <= sizeof(Call::arguments));

  static Status direct(Parameters... arguments, int32_t threads) {
    Team team(threads);
    return Kernel(team, arguments...);
  }

  static Status recorded(Team& team, const Word* arguments) { return unpack(team, arguments); }

  template <class... Words>
  static INLINE Status unpack(Team& team, const Word* next, Words... taken) {
    if constexpr (sizeof...(Words) == sizeof...(Parameters)) {
      return Kernel(team, taken...);
    } else {
      return unpack(team, next + 1, taken..., *next);
    }
  }
};

Status replay(Team& team, const Call* calls, int64_t count) {
  Status status = kDone;
  team.hold([&] {
    for (const Call* call = calls; call != calls + count && !status; ++call)
      status = call->kernel(team, call->arguments);
  });
  return status;
}

}  // namespace
