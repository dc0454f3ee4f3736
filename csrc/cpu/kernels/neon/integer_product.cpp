// Integer products with a few inputs: one pass over the weights as stored, at the speed of memory.
#include "cpu/kernels/neon/blocks.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr Index kPrefetchBytes = 2048;

// Lane g is the dot product of group g, or zero from `groups` on.
template <Format kFormat>
[[gnu::always_inline]] inline float32x4_t block_dots(const std::uint8_t* codes, const InputBlock& x,
                                                     Index groups) {
  const auto dots = [&](int group) {
    int32x4_t sums = vdupq_n_s32(0);
    if (group < groups) {
      const int8x16x2_t weights = unpack_group<kFormat>(codes + group * group_code_bytes(kFormat));
      sums = vdotq_s32(sums, weights.val[0], vld1q_s8(x.codes[group]));
      sums = vdotq_s32(sums, weights.val[1], vld1q_s8(x.codes[group] + 16));
    }
    return sums;
  };
  return vcvtq_f32_s32(vpaddq_s32(vpaddq_s32(dots(0), dots(1)), vpaddq_s32(dots(2), dots(3))));
}

template <Format kFormat>
float multiply_row(const MatrixView& weights, Index row, const InputBlock* x) {
  constexpr Index kBlockBytes = kBlockGroups * group_code_bytes(kFormat);
  const Index whole_blocks = weights.layout.cols / kBlockCols;
  const std::uint8_t* codes = weights.codes(row);
  float32x4_t sums = vdupq_n_f32(0);
  for (Index block = 0; block < whole_blocks; ++block, ++x, codes += kBlockBytes) {
    for (Index line = 0; line < kBlockBytes; line += 64) {
      __builtin_prefetch(codes + kPrefetchBytes + line);
    }
    const float32x4_t scales = block_scales<kFormat>(weights, row, block) * vld1q_f32(x->scales);
    sums = vfmaq_f32(sums, block_dots<kFormat>(codes, *x, kBlockGroups), scales);
  }
  if (const Index groups = weights.layout.cols % kBlockCols / kScaleGroup; groups > 0) {
    const float32x4_t scales = gather_scales<kFormat>(weights, row, whole_blocks, groups);
    sums = vfmaq_f32(sums, block_dots<kFormat>(codes, *x, groups), scales * vld1q_f32(x->scales));
  }
  return vaddvq_f32(sums);
}

void multiply(const ProductTask& task) {
  with_integer_format(task.weights.layout.format, [&]<Format kFormat>() {
    for (Index row = task.first; row < task.end; ++row) {
      for (Index input = 0; input < std::ssize(task.outputs); ++input) {
        const auto* x = reinterpret_cast<const InputBlock*>(task.input(input));
        task.outputs[input][row] = multiply_row<kFormat>(task.weights, row, x);
      }
    }
  });
}

}  // namespace

constinit const ProductKernel kIntegerProduct{"integer_products", input_bytes, prepare_input,
                                              multiply};

}  // namespace colibri::cpu::COLIBRI_ISA
