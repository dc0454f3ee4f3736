// Format 6: a codebook over rotated rows.
#pragma once

#include <vector>

#include "core/numbers.h"

namespace colibri::lattice {

inline constexpr Index kBlockCols = 256;
inline constexpr Index kBlockBytes = 98;
inline constexpr Index kWordsOffset = 64;  // before it: one codebook index for every 4 weights
inline constexpr Index kScaleOffset =
    96;  // before it: one word of signs and sub-scale for every 32
inline constexpr Index kCodebookRows = 256;  // of kCodebooks.iq3_xxs

// The length of the rotation's next tile, when this many columns are left.
Index tile_length(Index columns_left);

// Per column, the rotation's sign divided by the root of its tile's length. The rotation is a
// product with these, then a Walsh-Hadamard transform of each tile.
std::vector<float> rotation_factors(Index cols);

}  // namespace colibri::lattice
