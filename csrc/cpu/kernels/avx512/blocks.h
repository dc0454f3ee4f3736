// Operands for VNNI, which multiplies unsigned bytes by signed ones. Weight codes get a bias that
// makes them positive, and an input carries the corrections that take it out again.
//
// A group is handled as two halves of 16 codes: its even and odd columns if the weights have
// 4 bits, as their nibbles unpack, and otherwise its first and last 16.
#pragma once

#include "cpu/kernels/avx512/groups.h"

namespace colibri::cpu::COLIBRI_ISA {

// The groups whose halves fill a vector.
inline constexpr Index kBlockGroups = 4;

constexpr int code_bias(Format format) {
  return has_byte_codes(format) ? 128 : has_e2m1_codes(format) ? 12 : 8;
}

struct WeightBlock {
  __m512i halves[2];
};

// A vector of stored codes, of which only the first `bytes` are read.
inline __m512i load_codes(const std::uint8_t* codes, Index bytes) {
  return _mm512_maskz_loadu_epi32(first_lanes(std::clamp<Index>(bytes / 4, 0, kWideLanes)), codes);
}

inline __m512i bias_bytes(__m512i codes) {
  return codes ^ _mm512_set1_epi8(-128);
}

template <Format kFormat>
[[gnu::always_inline]] inline WeightBlock unpack_nibbles(__m512i packed) {
  const __m512i mask = _mm512_set1_epi8(15);
  const __m512i even = packed & mask;
  const __m512i odd = (packed >> 4) & mask;
  if constexpr (has_e2m1_codes(kFormat)) {
    const __m512i table = _mm512_broadcast_i32x4(
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
    return {{_mm512_shuffle_epi8(table, even), _mm512_shuffle_epi8(table, odd)}};
  }
  return {{even, odd}};
}

// The biased codes of the first `groups` groups. The rest of the block is arbitrary.
template <Format kFormat>
[[gnu::always_inline]] inline WeightBlock load_block(const std::uint8_t* codes, Index groups) {
  const Index bytes = groups * group_code_bytes(kFormat);
  if constexpr (has_byte_codes(kFormat)) {
    const __m512i a = bias_bytes(load_codes(codes, bytes));
    const __m512i b = bias_bytes(load_codes(codes + kLineBytes, bytes - kLineBytes));
    return {{__builtin_shufflevector(a, b, 0, 1, 4, 5, 8, 9, 12, 13),
             __builtin_shufflevector(a, b, 2, 3, 6, 7, 10, 11, 14, 15)}};
  } else {
    return unpack_nibbles<kFormat>(load_codes(codes, bytes));
  }
}

// 32 columns of an input, rounded to int8.
struct RoundedGroup {
  __m128i halves[2];
  __m128i corrections;  // for each word of the halves: minus the bias times its eight codes' sum
  float scale;          // times the unit of the weights' codes
};

inline RoundedGroup round_group(const float* x, Format format) {
  Wide a = load<Wide>(x);
  Wide b = load<Wide>(x + kWideLanes);
  if (!has_byte_codes(format)) {
    const Wide even =
        __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    b = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    a = even;
  }
  // Magnitudes are compared as bit patterns, so that a NaN wins and reaches the result.
  const WideInts size_a = as_type<WideInts>(a) & 0x7FFFFFFF;
  const WideInts size_b = as_type<WideInts>(b) & 0x7FFFFFFF;
  const int largest = _mm512_reduce_max_epi32(as_type<__m512i>(size_a > size_b ? size_a : size_b));
  const float scale = as_type<float>(largest) * (1.0f / 127);
  const float inverse = scale > 0 ? 1 / scale : 0.0f;

  const __m128i first = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a * inverse));
  const __m128i second = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(b * inverse));
  const __m128i ones = _mm_set1_epi8(1);
  const __m128i sums =
      _mm_add_epi16(_mm_maddubs_epi16(ones, first), _mm_maddubs_epi16(ones, second));
  const __m128i minus_bias = _mm_set1_epi16(static_cast<short>(-code_bias(format)));
  return {{first, second}, _mm_madd_epi16(sums, minus_bias), scale * code_unit(format)};
}

}  // namespace colibri::cpu::COLIBRI_ISA
