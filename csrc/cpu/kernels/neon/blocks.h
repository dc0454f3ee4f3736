// The integer kernels of NEON work on blocks of 128 columns: four groups, whose scales fill one
// vector. This folder is part of each instruction set that has NEON's dot product.
#pragma once

#include <arm_neon.h>

#include "cpu/kernels/codes.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {

inline constexpr Index kBlockGroups = 4;
inline constexpr Index kBlockCols = kBlockGroups * kScaleGroup;

// 128 columns of an input, padded with zeros.
struct alignas(16) InputBlock {
  std::int8_t codes[kBlockGroups][kScaleGroup];  // in the order of `unpack_group`
  float scales[kBlockGroups];                    // times `unpacked_unit`
};

Index input_bytes(Index cols);
void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared);

constexpr Index group_code_bytes(Format format) {
  return has_byte_codes(format) ? kScaleGroup : kScaleGroup / 2;
}

// What an unpacked code must be multiplied by, besides the scale, to give the weight.
constexpr float unpacked_unit(Format format) {
  return has_byte_codes(format) || has_e2m1_codes(format) ? code_unit(format) : 1.0f / 16;
}

// A group's codes as signed bytes: in column order for 8-bit weights, and for 4-bit weights the
// even columns, then the odd ones.
template <Format kFormat>
int8x16x2_t unpack_group(const std::uint8_t* codes) {
  const uint8x16_t packed = vld1q_u8(codes);
  if constexpr (has_byte_codes(kFormat)) {
    return {{vreinterpretq_s8_u8(packed), vreinterpretq_s8_u8(vld1q_u8(codes + 16))}};
  } else if constexpr (has_e2m1_codes(kFormat)) {
    const int8x16_t table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return {{vqtbl1q_s8(table, packed & 15), vqtbl1q_s8(table, packed >> 4)}};
  } else {
    // Flipping its top bit takes 8 from a nibble. It stays in the upper half, so 16 times too big.
    const uint8x16_t flipped = packed ^ 0x88;
    return {{vreinterpretq_s8_u8(flipped << 4), vreinterpretq_s8_u8(flipped & 0xF0)}};
  }
}

// The scales of the first `groups` groups of a block, and zeros for the rest.
template <Format kFormat>
float32x4_t gather_scales(const MatrixView& weights, Index row, Index block, Index groups) {
  float scales[kBlockGroups] = {};
  for (Index i = 0; i < groups; ++i) {
    const Index col = block * kBlockCols + i * kScaleGroup;
    scales[i] = scale_at<kFormat>(weights.scales(row), group_of(weights.layout, col));
  }
  return vld1q_f32(scales);
}

// The scales of a whole block.
template <Format kFormat>
float32x4_t block_scales(const MatrixView& weights, Index row, Index block) {
  const std::uint8_t* scales = weights.scales(row);
  if constexpr (info_of(kFormat).scale == ScaleType::kFloat16) {
    return vcvt_f32_f16(load<float16x4_t>(scales + block * sizeof(float16x4_t)));
  } else if constexpr (info_of(kFormat).scale == ScaleType::kExponent) {
    const uint32x4_t four = vdupq_n_u32(load<uint>(scales + block * kBlockGroups));
    const uint32x4_t shifted = vshlq_u32(four, int32x4_t{23, 15, 7, -1});
    return vreinterpretq_f32_u32(shifted & 0x7F800000);  // each byte is now a lane's exponent
  } else if constexpr (info_of(kFormat).group == kWholeRow) {
    return vdupq_n_f32(load<float>(scales));
  } else {
    if (has_one_group(weights.layout)) {
      return vdupq_n_f32(load<float>(scales));
    }
    if (weights.layout.group == 2 * kScaleGroup) {  // what published containers use
      const auto two = load<float32x2_t>(scales + block * sizeof(float32x2_t));
      return __builtin_shufflevector(two, two, 0, 0, 1, 1);
    }
    return gather_scales<kFormat>(weights, row, block, kBlockGroups);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
