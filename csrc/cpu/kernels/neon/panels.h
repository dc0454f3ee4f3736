// Integer products with many inputs.
//
// Eight weight rows are unpacked into a panel of signed bytes, whatever their format, which then
// meets the inputs four at a time. The instruction set supplies a Tile:
//   Group           one group of the panel's rows, and `pack`, which fills it;
//   Tile<kInputs>   the sums in registers, with `add` for a group and `result` for an input.
#pragma once

#include "cpu/kernels/neon/blocks.h"

namespace colibri::cpu::COLIBRI_ISA {

inline constexpr int kPanelRows = 8;

// One group of the panel's rows, before it is rearranged.
struct UnpackedGroup {
  int8x16x2_t codes[kPanelRows];
  float scales[kPanelRows];
};

// The first eight bytes of both vectors, and then the last eight of both.
inline int8x16x2_t zip_halves(int8x16_t a, int8x16_t b) {
  const int64x2_t first = vreinterpretq_s64_s8(a);
  const int64x2_t second = vreinterpretq_s64_s8(b);
  return {{vreinterpretq_s8_s64(vzip1q_s64(first, second)),
           vreinterpretq_s8_s64(vzip2q_s64(first, second))}};
}

// Rows past the task's end repeat its last; their results are dropped.
template <Format kFormat, typename Group>
void pack_panel(const ProductTask& task, Index first_row, Group* panel) {
  const MatrixView weights = task.weights;
  const auto row_of = [&](int i) { return std::min(first_row + i, task.end - 1); };
  const Index all_groups = weights.layout.cols / kScaleGroup;
  for (Index block = 0; block * kBlockGroups < all_groups; ++block) {
    const Index groups = std::min(kBlockGroups, all_groups - block * kBlockGroups);
    float scales[kPanelRows][kBlockGroups];
    for (int i = 0; i < kPanelRows; ++i) {
      store(scales[i], groups == kBlockGroups
                           ? block_scales<kFormat>(weights, row_of(i), block)
                           : gather_scales<kFormat>(weights, row_of(i), block, groups));
    }
    for (Index group = 0; group < groups; ++group) {
      const Index offset = (block * kBlockGroups + group) * group_code_bytes(kFormat);
      UnpackedGroup unpacked;
      for (int i = 0; i < kPanelRows; ++i) {
        unpacked.codes[i] = unpack_group<kFormat>(weights.codes(row_of(i)) + offset);
        unpacked.scales[i] = scales[i][group];
      }
      (panel++)->pack(unpacked);
    }
  }
}

// Inputs past the last repeat it.
template <template <int> class Tile, int kInputs, typename Group>
void multiply_tile(const ProductTask& task, const Group* panel, Index first_row, Index input) {
  const Index inputs = std::min<Index>(kInputs, std::ssize(task.outputs) - input);
  const InputBlock* x[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    x[i] = reinterpret_cast<const InputBlock*>(task.input(input + std::min<Index>(i, inputs - 1)));
  }
  Tile<kInputs> tile;
  for (Index left = task.weights.layout.cols / kScaleGroup; left > 0; left -= kBlockGroups) {
    for (Index group = 0; group < std::min(left, kBlockGroups); ++group) {
      tile.add(*panel++, x, group);
    }
    for (const InputBlock*& block : x) {
      ++block;
    }
  }
  float32x4x2_t results[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    results[i] = tile.result(i);
  }
  const Index rows = std::min<Index>(kPanelRows, task.end - first_row);
  for (Index i = 0; i < inputs; ++i) {
    float* out = task.outputs[input + i] + first_row;
    if (rows == kPanelRows) {
      store(out, results[i]);
    } else {
      std::memcpy(out, &results[i], rows * sizeof(float));
    }
  }
}

template <template <int> class Tile, typename Group>
void multiply_panels(const ProductTask& task) {
  const Index inputs = std::ssize(task.outputs);
  Group* panel = task.scratch.get<Group>(task.weights.layout.cols / kScaleGroup);
  for (Index first_row = task.first; first_row < task.end; first_row += kPanelRows) {
    with_integer_format(task.weights.layout.format,
                        [&]<Format kFormat>() { pack_panel<kFormat>(task, first_row, panel); });
    Index input = 0;
    for (; input + 2 < inputs; input += 4) {
      multiply_tile<Tile, 4>(task, panel, first_row, input);
    }
    if (input < inputs) {
      multiply_tile<Tile, 2>(task, panel, first_row, input);
    }
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
