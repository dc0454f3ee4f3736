// The register tile for `smmla`, which multiplies eight columns of two inputs by those of two
// weight rows. Its lanes are the first input with both rows, then the second with both.
#include "cpu/kernels/neon/panels.h"

namespace colibri::cpu::i8mm {
namespace {

constexpr int kRowPairs = kPanelRows / 2;

// A group of two rows or two inputs, eight columns of both to a vector.
int8x16x4_t interleave(int8x16x2_t first, int8x16x2_t second) {
  const int8x16x2_t front = zip_halves(first.val[0], second.val[0]);
  const int8x16x2_t back = zip_halves(first.val[1], second.val[1]);
  return {{front.val[0], front.val[1], back.val[0], back.val[1]}};
}

struct Group {
  void pack(const UnpackedGroup& rows) {
    for (int pair = 0; pair < kRowPairs; ++pair) {
      codes[pair] = interleave(rows.codes[2 * pair], rows.codes[2 * pair + 1]);
      const float32x2_t both = vld1_f32(rows.scales + 2 * pair);
      scales[pair] = vcombine_f32(both, both);
    }
  }

  int8x16x4_t codes[kRowPairs];
  float32x4_t scales[kRowPairs];
};

template <int kInputs>
struct Tile {
  [[gnu::always_inline]] void add(const Group& weights, const InputBlock* const (&x)[kInputs],
                                  Index group) {
    int8x16x4_t inputs[kInputs / 2];
    float32x4_t input_scales[kInputs / 2];
#pragma GCC unroll 2
    for (int i = 0; i < kInputs / 2; ++i) {
      const InputBlock& first = *x[2 * i];
      const InputBlock& second = *x[2 * i + 1];
      inputs[i] = interleave(vld1q_s8_x2(first.codes[group]), vld1q_s8_x2(second.codes[group]));
      input_scales[i] =
          vcombine_f32(vdup_n_f32(first.scales[group]), vdup_n_f32(second.scales[group]));
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < kRowPairs; ++pair) {
#pragma GCC unroll 2
      for (int i = 0; i < kInputs / 2; ++i) {
        int32x4_t dots = vdupq_n_s32(0);
        for (int step = 0; step < 4; ++step) {
          dots = vmmlaq_s32(dots, inputs[i].val[step], weights.codes[pair].val[step]);
        }
        const float32x4_t scales = weights.scales[pair] * input_scales[i];
        sums[i][pair] = vfmaq_f32(sums[i][pair], vcvtq_f32_s32(dots), scales);
      }
    }
  }

  float32x4x2_t result(int input) const {
    const auto two_rows = [&](int pair) {
      const float32x4_t both_inputs = sums[input / 2][pair];
      return input % 2 == 0 ? vget_low_f32(both_inputs) : vget_high_f32(both_inputs);
    };
    return {{vcombine_f32(two_rows(0), two_rows(1)), vcombine_f32(two_rows(2), two_rows(3))}};
  }

  float32x4_t sums[kInputs / 2][kRowPairs] = {};
};

}  // namespace

constinit const ProductKernel kTiledIntegerProduct{"tiled_integer_products", input_bytes,
                                                   prepare_input, multiply_panels<Tile, Group>};

}  // namespace colibri::cpu::i8mm
