// An input as the products with GGUF's and MLX's formats read it.
#include <algorithm>

#include "cpu/kernels/blocks/chunk.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {
namespace {

constexpr int kGroups = kChunkCols / kScaleGroup;
constexpr int kGroupVectors = kScaleGroup / kWidth;
// Beside this, a float's last bit is worth 1. So a sum with it rounds to the nearest integer.
constexpr float kRounder = 0x1.8p23f;

// Lane i joins the lanes of rows[i].
template <typename Join>
[[gnu::always_inline]] inline Words across(Words (&rows)[kWidth], const Join& join) {
  transpose(rows);
  return join(join(join(rows[0], rows[1]), join(rows[2], rows[3])),
              join(join(rows[4], rows[5]), join(rows[6], rows[7])));
}

void round_chunk(const float* x, const Shape& shape, InputChunk& out) {
  // Magnitudes are compared as bit patterns, so that a NaN wins and reaches the result.
  const auto larger = [](Words a, Words b) { return a > b ? a : b; };
  Words sizes[kGroups] = {};
  for (int i = 0; i < kGroups * kGroupVectors; ++i) {
    sizes[i / kGroupVectors] =
        larger(sizes[i / kGroupVectors], load<Words>(x + i * kWidth) & 0x7FFFFFFF);
  }
  const Floats scales = Floats(across(sizes, larger)) * (1.0f / 127);
  const Floats inverses = scales > 0 ? 1 / scales : Floats{};

  Words totals[2][kWidth];
  for (int group = 0; group < kGroups; ++group) {
    Words codes[kGroupVectors];
    for (int i = 0; i < kGroupVectors; ++i) {
      const Floats rounded =
          load(x + group * kScaleGroup + i * kWidth) * inverses[group] + kRounder;
      codes[i] = Words(rounded) - as_type<uint>(kRounder);
    }
    store_low_bytes(codes, out.codes + group * kScaleGroup);
    if (shape.halves == 1) {
      totals[0][group] = codes[0] + codes[1] + codes[2] + codes[3];
    } else {
      totals[group / 4][group % 4 * 2] = codes[0] + codes[1];
      totals[group / 4][group % 4 * 2 + 1] = codes[2] + codes[3];
    }
  }
  out.scales[0] =
      shape.halves == 1 ? scales : __builtin_shufflevector(scales, scales, 0, 0, 1, 1, 2, 2, 3, 3);
  out.scales[1] = __builtin_shufflevector(scales, scales, 4, 4, 5, 5, 6, 6, 7, 7);
  for (int half = 0; half < shape.halves; ++half) {
    // No true sum needs more than 16 bits. Those of a NaN's codes must not overflow later.
    const Ints sums =
        Ints(across(totals[half], [](Words a, Words b) { return a + b; }) << 16) >> 16;
    out.sums[half] = to_floats(sums) * out.scales[half];
    out.corrections[half] = sums * (lowering(shape.largest) - shape.zero);
  }
}

}  // namespace

Index input_bytes(Index cols) {
  return ceil_div(cols, kChunkCols) * sizeof(InputChunk);
}

void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  const Shape shape = Unpacker(weights).shape;
  auto* chunk = reinterpret_cast<InputChunk*>(prepared);
  Index left = weights.cols;
  for (; left >= kChunkCols; left -= kChunkCols, x += kChunkCols) {
    round_chunk(x, shape, *chunk++);
  }
  if (left > 0) {
    float padded[kChunkCols] = {};
    std::copy_n(x, left, padded);
    round_chunk(padded, shape, *chunk);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
