// The part of Metal's standard library that needs the emulator or the host's own instructions.
#pragma once

#include <immintrin.h>

#include "../../../csrc/gpu/cuda/msl_types.h"
#include "emulator.h"

namespace msl {

// Neither instruction flushes a subnormal half, whatever the floating-point mode.
MSL_INLINE half::half(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}

MSL_INLINE half::operator float() const {
  return _cvtsh_ss(bits);
}

// A float has more than twice the digits of a half, so rounding twice does no harm here.
MSL_INLINE half2 operator+(half2 a, half2 b) {
  return half2(float2(a) + float2(b));
}

MSL_INLINE half2 operator-(half2 a, half2 b) {
  return half2(float2(a) - float2(b));
}

MSL_INLINE half2 operator*(half2 a, half2 b) {
  return half2(float2(a) * float2(b));
}

// Here it would. So the digits that a float lacks are folded into its last one (rounding to odd),
// which keeps a near tie from becoming a tie.
MSL_INLINE half fused_half(float a, float b, float c) {
  constexpr ulong kLastFloatDigit = ulong{1} << 29;
  const ulong sum = as_type<ulong>(double{a} * b + c);
  const ulong lost = sum % kLastFloatDigit;
  const ulong odd = (sum - lost) | (lost != 0 ? kLastFloatDigit : 0);
  return half(static_cast<float>(as_type<double>(odd)));
}

MSL_INLINE half2 fma(half2 a, half2 b, half2 c) {
  return {fused_half(a.x, b.x, c.x), fused_half(a.y, b.y, c.y)};
}

MSL_INLINE float exp2(float x) {
  return ::exp2f(x);
}

MSL_INLINE uint simdgroup_of(uint thread) {
  return thread / emulator::kSimdWidth;
}

MSL_INLINE uint popcount(uint x) {
  return __builtin_popcount(x);
}

// As a default argument, this gives the place of the call.
constexpr emulator::CallSite caller(const char* file = __builtin_FILE(),
                                    int line = __builtin_LINE()) {
  return {file, line};
}

template <typename T>
MSL_INLINE T simd_shuffle(T value, ushort lane, emulator::CallSite site = caller()) {
  return as_type<T>(emulator::shuffle(as_type<uint>(value), lane, site));
}

template <typename T>
MSL_INLINE T simd_shuffle_xor(T value, ushort mask, emulator::CallSite site = caller()) {
  return simd_shuffle(value, emulator::current_lane() ^ mask, site);
}

// The lowest lanes keep their own value.
template <typename T>
MSL_INLINE T simd_shuffle_up(T value, ushort distance, emulator::CallSite site = caller()) {
  const uint lane = emulator::current_lane();
  return simd_shuffle(value, lane < distance ? lane : lane - distance, site);
}

MSL_INLINE void threadgroup_barrier(mem_flags, emulator::CallSite site = caller()) {
  emulator::threadgroup_barrier(site);
}

// All ones: a NaN as a float or a half, and far out of range as an index.
template <typename Array>
void poison(Array& array) {
  memset(static_cast<void*>(&array), 0xFF, sizeof(Array));
}

}  // namespace msl

#include "simdgroup_matrix.h"
