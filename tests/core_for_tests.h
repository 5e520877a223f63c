// Put before the native core's sources by tests/core_builds.py.
//
// It replaces the four instructions that set the VNNI and BF16 builds apart with plain loops,
// written from their definitions, so that processors without them can test the code around them.
#pragma once

#define UNROLL  // unrolled tiles take minutes to compile with sanitizers

#if RIFFLE8_VNNI
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

template <class Vector>
static Vector emulated_dpbusd(Vector sums, Vector a, Vector b) {
  uint32_t lanes[sizeof(Vector) / 4];
  uint8_t left[sizeof(Vector)];
  int8_t right[sizeof(Vector)];
  memcpy(lanes, &sums, sizeof sums), memcpy(left, &a, sizeof a), memcpy(right, &b, sizeof b);
  for (unsigned i = 0; i < sizeof(Vector); ++i) lanes[i / 4] += left[i] * right[i];
  memcpy(&sums, lanes, sizeof sums);
  return sums;
}

#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
#define _mm512_dpbusd_epi32 emulated_dpbusd
#endif

#if RIFFLE8_BF16
static __m512i emulated_permutex2var_epi8(__m512i first, __m512i index, __m512i second) {
  uint8_t table[128], bytes[64];
  memcpy(table, &first, 64), memcpy(table + 64, &second, 64), memcpy(bytes, &index, 64);
  for (uint8_t& byte : bytes) byte = table[byte & 127];
  memcpy(&index, bytes, 64);
  return index;
}

// The odd elements first, and subnormal ones as zero.
static __m512 emulated_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto widen = [](__m512bh pairs, int odd) {
    const __v16su bits = odd ? (__v16su)pairs & 0xFFFF0000 : (__v16su)pairs << 16;
    return (__m512)(bits & ((bits & 0x7F800000) != 0));
  };
  sums = _mm512_fmadd_ps(widen(a, 1), widen(b, 1), sums);
  return _mm512_fmadd_ps(widen(a, 0), widen(b, 0), sums);
}

#define _mm512_permutex2var_epi8 emulated_permutex2var_epi8
#define _mm512_dpbf16_ps emulated_dpbf16_ps
#endif
