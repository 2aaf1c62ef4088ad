// Vectors of floats as wide as the build's target allows, on the vector extensions of GCC and Clang.
#pragma once

#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "../formulas.h"

namespace ck::cpu {

#if defined(CK_LANES)  // lets tests run any width on any processor
constexpr int kLanes = CK_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr float kLog2E = 1.4426950408889634f;

template <class V>
CK_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
CK_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

CK_INLINE Vec splat(float x) { return x - Vec{}; }

// Gives y if either is NaN.
CK_INLINE Vec larger(Vec x, Vec y) { return x > y ? x : y; }

CK_INLINE float sum(Vec x) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

CK_INLINE float largest(Vec x) {
  float best = x[0];
  for (int i = 1; i < kLanes; ++i) best = x[i] > best ? x[i] : best;
  return best;
}

// 2^x for x < 127, within 2e-7. It is exactly 0 from -127 down, and NaN for NaN.
CK_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves round(x) + the exponent's bias in the low bits
  x = larger(splat(-127), x);
  const Vec rounded = x + kRounder, f = x - (rounded - kRounder);
  // Minimax fit of 2^f on [-0.5, 0.5].
  const Vec tail = 0.0555073375f + f * (0.00967151286f + f * 0.00132647271f);
  return (1.f + f * (0.693146978f + f * (0.240222421f + f * tail))) * Vec(Words(rounded) << 23);
}

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(CK_LANES)  // GCC's own AVX2 code for these is slower
CK_INLINE Words load_widened(const void* from) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
CK_INLINE void store_narrowed(void* to, Words x) {
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
#else
CK_INLINE Words load_widened(const void* from) { return __builtin_convertvector(read<HalfWords>(from), Words); }
CK_INLINE void store_narrowed(void* to, Words x) { write(to, __builtin_convertvector(x, HalfWords)); }
#endif

CK_INLINE Vec load(const float* from) { return read<Vec>(from); }
CK_INLINE void store(float* to, Vec x) { write(to, x); }

CK_INLINE Vec load(const BFloat16* from) { return Vec(load_widened(from) << 16); }
CK_INLINE void store(BFloat16* to, Vec x) {
  const Words bits = Words(x), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_narrowed(to, x == x ? nearest_even : Words{} + 0x7fc0);
}

#if defined(__AVX512F__) && !defined(CK_LANES)
CK_INLINE Vec load(const Float16* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
CK_INLINE void store(Float16* to, Vec x) { write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__) && !defined(CK_LANES)
CK_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
CK_INLINE void store(Float16* to, Vec x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
constexpr uint32_t kBiasGap = (127 - 15) << 23;

CK_INLINE Vec load(const Float16* from) {
  const Words bits = load_widened(from), size = bits & 0x7fff, normal = (size << 13) + kBiasGap;
  const Words subnormal = Words(Vec(Words(splat(0.5f)) + size) - 0.5f);  // floats near 0.5 are 2^-24 apart
  return Vec((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kBiasGap) | (bits & 0x8000) << 16);
}

CK_INLINE void store(Float16* to, Vec x) {
  const Words bits = Words(x) & 0x7fffffff;
  const Vec size = Vec(bits);
  const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - kBiasGap + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  store_narrowed(to, (size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond) | (Words(x) >> 16 & 0x8000));
}
#endif

// How much of a vector lies inside an array: all of it, or the first `count` lanes, with the others read as 0.
struct Whole {
  template <class T>
  CK_INLINE Vec load(const T* from) const {
    return cpu::load(from);
  }
  template <class T>
  CK_INLINE void store(T* to, Vec x) const {
    cpu::store(to, x);
  }
};

struct Part {
  int64_t count;

  template <class T>
  Vec load(const T* from) const {
    T lanes[kLanes] = {};
    std::memcpy(lanes, from, count * sizeof(T));
    return cpu::load(lanes);
  }
  template <class T>
  void store(T* to, Vec x) const {
    T lanes[kLanes];
    cpu::store(lanes, x);
    std::memcpy(to, lanes, count * sizeof(T));
  }
};

// Calls body(offset, Whole or Part) over an array of any length.
template <class Body>
CK_INLINE void for_vectors(int64_t length, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= length; at += kLanes) body(at, Whole{});
  if (at < length) body(at, Part{length - at});
}

}  // namespace ck::cpu
