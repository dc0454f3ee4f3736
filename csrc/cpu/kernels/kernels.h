// What the files of this folder offer one another.
#pragma once

#include "core/errors.h"
#include "core/operations.h"
#include "cpu/kernels/simd.h"
#include "cpu/workspace.h"

namespace colibri::cpu::COLIBRI_ISA {

#define COLIBRI_DECLARE(Op) void run(const Op& op, Workspace& workspace);
COLIBRI_OPERATIONS(COLIBRI_DECLARE)
#undef COLIBRI_DECLARE

// `out` may be `gate` or `up`.
void activate(const Activation& activation, const float* gate, const float* up, Index count,
              float* out);

void decode_row(const MatrixView& matrix, Index row, float* out);
void convert(const MatrixView& source, const MutableMatrixView& target);

// Format 6's rotation, given lattice::rotation_factors. `out` may be `x`.
void rotate(const float* x, std::span<const float> factors, float* out);
void encode_lattice_row(const float* rotated, Index cols, std::uint8_t* out);

inline Index first_position(const Spans& spans, Index span) {
  return *spans.starts.row<std::int32_t>(span) + spans.first_row;
}

}  // namespace colibri::cpu::COLIBRI_ISA
