// Reading a cache's numbers as floats. An 8-bit code still lacks its scale.
#pragma once

#include "cpu/kernels/attention/block.h"

namespace colibri::cpu::COLIBRI_ISA {

// A wide vector has eight columns of this many keys, side by side.
inline constexpr int kSideBySide = kWideLanes / kWidth;

inline Floats load_eight(const float* numbers) {
  return load(numbers);
}

inline Floats load_eight(const Half* numbers) {
  return load_f16(numbers);
}

inline Floats load_eight(const std::int8_t* numbers) {
  return to_floats(load_int8(numbers));
}

#if defined(__AVX512F__)

inline Wide load_wide(const float* numbers) {
  return load<Wide>(numbers);
}

inline Wide load_wide(const Half* numbers) {
  return _mm512_cvtph_ps(load<__m256i>(numbers));
}

inline Wide widen_codes(__m128i codes) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
}

inline Wide load_wide(const std::int8_t* numbers) {
  return widen_codes(load<__m128i>(numbers));
}

inline Wide side_by_side(const float* first, const float* last) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(load(first)), load(last), 1);
}

inline Wide side_by_side(const Half* first, const Half* last) {
  return _mm512_cvtph_ps(_mm256_set_m128i(load<__m128i>(last), load<__m128i>(first)));
}

inline Wide side_by_side(const std::int8_t* first, const std::int8_t* last) {
  const __m128i low = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(first));
  return widen_codes(_mm_blend_epi32(low, _mm_set1_epi64x(load<std::int64_t>(last)), 0b1100));
}

inline Wide side_by_side(float first, float last) {
  return _mm512_mask_blend_ps(0xFF00, broadcast(first), broadcast(last));
}

// Eight floats, once for each key.
inline Wide load_repeated(const float* numbers) {
  return _mm512_broadcast_f32x8(load(numbers));
}

#else

template <typename Number>
Wide load_wide(const Number* numbers) {
  return load_eight(numbers);
}

template <typename Number>
Wide side_by_side(const Number* first, const Number*) {
  return load_eight(first);
}

inline Wide side_by_side(float first, float) {
  return splat(first);
}

inline Wide load_repeated(const float* numbers) {
  return load(numbers);
}

#endif

}  // namespace colibri::cpu::COLIBRI_ISA
