// Weights and inputs as tiles of bfloat16. Integer tiles would have to be emptied after every
// group to apply its scale, which takes longer than multiplying them.
#pragma once

#include "cpu/kernels/avx512/panels.h"

namespace colibri::cpu::amx {

inline constexpr Index kTileRows = 16;

// Of weights: a row holds one group of a weight row.
// Of inputs: a row holds one pair of a group's columns, for 16 inputs.
// Of sums: a row holds a weight row's float32 sums, for 16 inputs.
struct Tile {
  __m512i rows[kTileRows];
};

inline constexpr Index kPanelTiles = kPanelRows / kTileRows;
using UnpackedPanel = Tile[kSpanGroups][kPanelTiles];

// Up to 16 inputs, as a tile for each group.
void prepare_inputs(std::span<float* const> inputs, const MatrixLayout& weights,
                    std::uint8_t* prepared);

// Rows past the task's end repeat its last.
void unpack_panel(const ProductTask& task, const Panel& panel, UnpackedPanel& unpacked);

}  // namespace colibri::cpu::amx
