// Stored planes that lie otherwise in memory than in a file. Nothing is lost on the way.
#pragma once

#include "core/formats.h"

namespace colibri::io {

// The bytes of a row of 2-bit codes (format 3) or 3-bit codes (format 5).
Index narrow_row_bytes(int bits, Index cols);

// Fills the code plane of `target` with the same numbers, as nibbles offset by 8.
void widen_codes(const std::uint8_t* stored, int bits, const MutableMatrixView& target);

// Fills the scale plane of `target`: each stored row of scales serves `group` rows.
void repeat_block_scales(const std::uint8_t* stored, const MutableMatrixView& target);

// Throws InputError unless a GGUF file can have this matrix, with a scale inside each block.
void require_split_blocks(const MatrixLayout& layout);

// Fills both planes of `target` from such blocks.
void split_blocks(const std::uint8_t* stored, const MutableMatrixView& target);

}  // namespace colibri::io
