#include "cpu/kernels/neon/blocks.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Rounds 32 values to int8, in column order, and returns their scale.
float round_group(const float* x, int8x16x2_t& codes) {
  // Magnitudes are compared as bit patterns, so that a NaN wins and reaches the result.
  uint32x4_t largest = vdupq_n_u32(0);
  for (int i = 0; i < kScaleGroup; i += 4) {
    largest = vmaxq_u32(largest, load<uint32x4_t>(x + i) & 0x7FFFFFFF);
  }
  const float scale = as_type<float>(vmaxvq_u32(largest)) * (1.0f / 127);
  const float inverse = scale > 0 ? 1 / scale : 0.0f;

  const auto four = [&](int i) { return vcvtnq_s32_f32(vld1q_f32(x + i) * inverse); };
  const auto eight = [&](int i) { return vqmovn_high_s32(vqmovn_s32(four(i)), four(i + 4)); };
  const auto sixteen = [&](int i) { return vqmovn_high_s16(vqmovn_s16(eight(i)), eight(i + 8)); };
  codes = {{sixteen(0), sixteen(16)}};
  return scale;
}

}  // namespace

Index input_bytes(Index cols) {
  return ceil_div(cols, kBlockCols) * sizeof(InputBlock);
}

void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  auto* blocks = reinterpret_cast<InputBlock*>(prepared);
  if (weights.cols % kBlockCols != 0) {
    blocks[weights.cols / kBlockCols] = {};
  }
  const float unit = unpacked_unit(weights.format);
  for (Index index = 0; index < weights.cols / kScaleGroup; ++index) {
    InputBlock& block = blocks[index / kBlockGroups];
    const Index group = index % kBlockGroups;
    int8x16x2_t codes;
    block.scales[group] = round_group(x + index * kScaleGroup, codes) * unit;
    if (!has_byte_codes(weights.format)) {
      codes = vuzpq_s8(codes.val[0], codes.val[1]);
    }
    store(block.codes[group], codes);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
