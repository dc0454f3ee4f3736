// The integer kernels work on blocks of 256 columns: eight groups, whose scales fill one vector.
//
// AVX2 multiplies unsigned bytes by signed ones. So 4-bit codes are used with a bias that makes
// them positive, which each input's `corrections` take out again; 8-bit codes hand their sign to
// the input.
#pragma once

#include "cpu/kernels/codes.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::avx2 {

inline constexpr Index kBlockGroups = 8;
inline constexpr Index kBlockCols = kBlockGroups * kScaleGroup;

constexpr int code_bias(Format format) {
  return has_byte_codes(format) ? 0 : has_e2m1_codes(format) ? 12 : 8;
}

constexpr Index block_code_bytes(Format format) {
  return has_byte_codes(format) ? kBlockCols : kBlockCols / 2;
}

// 256 columns of an input, padded with zeros.
struct alignas(64) InputBlock {
  // In column order for 8-bit weights. For 4-bit weights, as their nibbles unpack: of every 64
  // columns the 32 even ones, then the 32 odd ones.
  std::int8_t codes[kBlockCols];
  float scales[kBlockGroups];
  // Minus the bias times the sum of a group's codes: over bytes 0 and 1 of every four, and over
  // bytes 2 and 3. Those are the two 16-bit sums that the tiled kernel keeps for a group.
  std::int16_t corrections[kBlockGroups][2];
};

Index input_bytes(Index cols);
void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared);

inline __m256i load_bytes(const void* source) {
  return load<__m256i>(source);
}

// Neighbouring 16-bit sums, added and turned into floats.
inline Floats widen(__m256i sums) {
  return _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}

// 16-bit sums of neighbouring products of signed bytes; `magnitudes` is |weights|.
inline __m256i multiply_signed(__m256i weights, __m256i magnitudes, __m256i x) {
  return _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(x, weights));
}

struct BiasedCodes {
  __m256i even;
  __m256i odd;
};

template <Format kFormat>
BiasedCodes unpack_nibbles(__m256i packed) {
  const __m256i mask = _mm256_set1_epi8(15);
  const BiasedCodes nibbles{packed & mask, _mm256_srli_epi16(packed, 4) & mask};
  if constexpr (has_e2m1_codes(kFormat)) {
    const __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
    return {_mm256_shuffle_epi8(table, nibbles.even), _mm256_shuffle_epi8(table, nibbles.odd)};
  }
  return nibbles;
}

// The scales of the first `groups` groups of a block, and zeros for the rest.
template <Format kFormat>
Floats gather_scales(const MatrixView& weights, Index row, Index block, Index groups) {
  Floats scales = {};
  for (Index i = 0; i < groups; ++i) {
    const Index col = block * kBlockCols + i * kScaleGroup;
    scales[i] = scale_at<kFormat>(weights.scales(row), group_of(weights.layout, col));
  }
  return scales;
}

// The scales of a whole block.
template <Format kFormat>
Floats block_scales(const MatrixView& weights, Index row, Index block) {
  const std::uint8_t* scales = weights.scales(row);
  if constexpr (info_of(kFormat).scale == ScaleType::kFloat16) {
    return load_f16(scales + block * kBlockGroups * 2);
  } else if constexpr (info_of(kFormat).scale == ScaleType::kExponent) {
    const __m128i exponents = _mm_cvtsi64_si128(load<std::int64_t>(scales + block * kBlockGroups));
    return as_type<Floats>(_mm256_slli_epi32(_mm256_cvtepu8_epi32(exponents), 23));
  } else if constexpr (info_of(kFormat).group == kWholeRow) {
    return splat(load<float>(scales));
  } else {
    if (has_one_group(weights.layout)) {
      return splat(load<float>(scales));
    }
    if (weights.layout.group == 2 * kScaleGroup) {  // what published containers use
      const auto four = load<__m128>(scales + block * sizeof(__m128));
      return __builtin_shufflevector(four, four, 0, 0, 1, 1, 2, 2, 3, 3);
    }
    return gather_scales<kFormat>(weights, row, block, kBlockGroups);
  }
}

// The last block of a row whose length is no multiple of 256, padded so that it reads as a whole
// one.
template <Format kFormat>
struct ShortBlock {
  void fill(const MatrixView& weights, Index row) {
    const Index block = weights.layout.cols / kBlockCols;
    const Index groups = weights.layout.cols % kBlockCols / kScaleGroup;
    const std::uint8_t* source = weights.codes(row) + block * sizeof(codes);
    for (Index i = 0; i < groups * Index{sizeof(codes)} / kBlockGroups; i += sizeof(__m128i)) {
      store(codes + i, load<__m128i>(source + i));
    }
    scales = gather_scales<kFormat>(weights, row, block, groups);
  }

  alignas(32) std::uint8_t codes[block_code_bytes(kFormat)] = {};
  Floats scales = {};
};

}  // namespace colibri::cpu::avx2
