// Reading groups of 32 weights with AVX-512. The amx set is built on this folder too.
#pragma once

#include "cpu/kernels/codes.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/wide.h"

namespace colibri::cpu::COLIBRI_ISA {

// The groups whose scales fill one vector.
inline constexpr Index kSpanGroups = 16;
inline constexpr Index kLineBytes = 64;
inline constexpr WideInts kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

constexpr Index group_code_bytes(Format format) {
  return has_byte_codes(format) ? kScaleGroup : kScaleGroup / 2;
}

// A mask of up to 16 lanes. A masked load touches no memory in the others.
inline __mmask16 first_lanes(Index count) {
  return static_cast<__mmask16>((1u << count) - 1);
}

inline Wide permute(Wide values, WideInts sources) {
  return _mm512_permutexvar_ps(as_type<__m512i>(sources), values);
}

inline Wide to_floats(__m512i values) {
  return __builtin_convertvector(as_type<WideInts>(values), Wide);
}

// Into the second-level cache, which can wait for more lines at once than the first.
inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or GCC takes this for a function without effect, and drops its calls
}

// The scales of `count` groups from `first`, a multiple of kSpanGroups. Other lanes are finite.
template <Format kFormat>
[[gnu::always_inline]] inline Wide span_scales(const MatrixView& weights, Index row, Index first,
                                               Index count) {
  const std::uint8_t* scales = weights.scales(row);
  if constexpr (info_of(kFormat).scale == ScaleType::kFloat16) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), scales + 2 * first));
  } else if constexpr (info_of(kFormat).scale == ScaleType::kExponent) {
    const __m128i exponents = _mm_maskz_loadu_epi8(first_lanes(count), scales + first);
    return as_type<Wide>(as_type<WideInts>(_mm512_cvtepu8_epi32(exponents)) << 23);
  } else if constexpr (info_of(kFormat).group == kWholeRow) {
    return broadcast(load<float>(scales));
  } else {
    if (has_one_group(weights.layout)) {
      return broadcast(load<float>(scales));
    }
    if (weights.layout.group == 2 * kScaleGroup) {  // what published containers use
      const __mmask16 stored = first_lanes(ceil_div(count, 2));
      return permute(_mm512_maskz_loadu_ps(stored, scales + first / 2 * sizeof(float)),
                     kLaneNumbers / 2);
    }
    Wide gathered = {};
    for (Index i = 0; i < count; ++i) {
      gathered[i] = scale_at<kFormat>(scales, (first + i) * kScaleGroup / weights.layout.group);
    }
    return gathered;
  }
}

// Where the scale of a row's group lies, counted from the row's first.
inline Index scale_offset(const MatrixView& weights, Index group) {
  const MatrixLayout& layout = weights.layout;
  return group_of(layout, group * kScaleGroup) * storage_of(info_of(layout.format).scale).bytes;
}

// Of 16 by 16 words. Four perfect shuffles swap the bits of a word's row with those of its column.
template <typename Vector>
[[gnu::always_inline]] inline void transpose_words(Vector (&rows)[kWideLanes]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    WideInts mixed[kWideLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kWideLanes / 2; ++i) {
      const auto a = as_type<WideInts>(rows[i]);
      const auto b = as_type<WideInts>(rows[i + kWideLanes / 2]);
      mixed[2 * i] =
          __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29,
                                                 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kWideLanes; ++i) {
      rows[i] = as_type<Vector>(mixed[i]);
    }
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
