// What the library is and what this processor can run, in code that any processor can run.
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "openmp.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* riffle8_source_digest() { return RIFFLE8_SOURCE_DIGEST; }

OpenMp riffle8_openmp;

EXPORT void riffle8_use_openmp(const OpenMp* functions) { riffle8_openmp = *functions; }

// Whether the processor has a feature, named as in the compiler's options, and the operating
// system saves its registers.
EXPORT int32_t riffle8_supports(const char* feature) {
#ifdef __x86_64__
  enum { kEax, kEbx, kEcx, kEdx };
  constexpr uint32_t kYmm = 0x06, kZmm = 0xE6;
  static const struct {
    const char* name;
    uint32_t leaf, subleaf, word, bit, saved_state;
  } features[] = {
      {"fma", 1, 0, kEcx, 12, kYmm},       {"f16c", 1, 0, kEcx, 29, kYmm},
      {"avx2", 7, 0, kEbx, 5, kYmm},       {"avxvnni", 7, 1, kEax, 4, kYmm},
      {"avx512f", 7, 0, kEbx, 16, kZmm},   {"avx512dq", 7, 0, kEbx, 17, kZmm},
      {"avx512bw", 7, 0, kEbx, 30, kZmm},  {"avx512vl", 7, 0, kEbx, 31, kZmm},
      {"avx512vbmi", 7, 0, kEcx, 1, kZmm}, {"avx512vnni", 7, 0, kEcx, 11, kZmm},
      {"avx512bf16", 7, 1, kEax, 5, kZmm},
  };
  uint32_t words[4], saved, unused;
  const auto ask = [&](uint32_t leaf, uint32_t subleaf) {
    return __get_cpuid_count(leaf, subleaf, &words[kEax], &words[kEbx], &words[kEcx], &words[kEdx]);
  };
  if (!ask(1, 0) || !(words[kEcx] & bit_OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  for (const auto& each : features) {
    if (strcmp(each.name, feature) != 0) continue;
    return (saved & each.saved_state) == each.saved_state && ask(each.leaf, each.subleaf) &&
           (words[each.word] >> each.bit & 1);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* name) {
    int32_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  if (strcmp(feature, "dotprod") == 0) return has("hw.optional.arm.FEAT_DotProd");
  if (strcmp(feature, "i8mm") == 0) return has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__) && defined(__linux__)
  // By number, as older headers lack HWCAP_ASIMDDP and HWCAP2_I8MM.
  if (strcmp(feature, "dotprod") == 0) return getauxval(AT_HWCAP) >> 20 & 1;
  if (strcmp(feature, "i8mm") == 0) return getauxval(AT_HWCAP2) >> 13 & 1;
#endif
  (void)feature;
  return 0;
}
