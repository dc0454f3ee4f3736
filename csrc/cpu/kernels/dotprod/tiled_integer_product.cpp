// The register tile for `sdot`. A vector holds four columns of four weight rows, and meets four
// bytes of an input, so no sum crosses lanes.
#include "cpu/kernels/neon/panels.h"

namespace colibri::cpu::dotprod {
namespace {

constexpr int kStrips = kPanelRows / 4;

struct Group {
  void pack(const UnpackedGroup& rows) {
    for (int strip = 0; strip < kStrips; ++strip) {
      for (int half = 0; half < 2; ++half) {
        const auto row = [&](int i) {
          return vreinterpretq_s32_s8(rows.codes[4 * strip + i].val[half]);
        };
        const int32x4x2_t upper = vzipq_s32(row(0), row(1));
        const int32x4x2_t lower = vzipq_s32(row(2), row(3));
        for (int i = 0; i < 2; ++i) {
          store(&codes[half][strip][2 * i],
                zip_halves(vreinterpretq_s8_s32(upper.val[i]), vreinterpretq_s8_s32(lower.val[i])));
        }
      }
      scales[strip] = vld1q_f32(rows.scales + 4 * strip);
    }
  }

  int8x16_t codes[2][kStrips][4];  // [half of the group, strip, four columns]
  float32x4_t scales[kStrips];
};

[[gnu::always_inline]] inline int32x4_t add_half(int32x4_t dots, const int8x16_t (&weights)[4],
                                                 int8x16_t x) {
  dots = vdotq_laneq_s32(dots, weights[0], x, 0);
  dots = vdotq_laneq_s32(dots, weights[1], x, 1);
  dots = vdotq_laneq_s32(dots, weights[2], x, 2);
  return vdotq_laneq_s32(dots, weights[3], x, 3);
}

template <int kInputs>
struct Tile {
  [[gnu::always_inline]] void add(const Group& weights, const InputBlock* const (&x)[kInputs],
                                  Index group) {
#pragma GCC unroll 2
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        const std::int8_t* input = x[i]->codes[group];
        int32x4_t dots = add_half(vdupq_n_s32(0), weights.codes[0][strip], vld1q_s8(input));
        dots = add_half(dots, weights.codes[1][strip], vld1q_s8(input + 16));
        const float32x4_t scales = weights.scales[strip] * x[i]->scales[group];
        sums[i][strip] = vfmaq_f32(sums[i][strip], vcvtq_f32_s32(dots), scales);
      }
    }
  }

  float32x4x2_t result(int input) const { return {{sums[input][0], sums[input][1]}}; }

  float32x4_t sums[kInputs][kStrips] = {};
};

}  // namespace

constinit const ProductKernel kTiledIntegerProduct{"tiled_integer_products", input_bytes,
                                                   prepare_input, multiply_panels<Tile, Group>};

}  // namespace colibri::cpu::dotprod
