// What the files of this folder offer one another.
#pragma once

#include "core/errors.h"
#include "core/operations.h"
#include "cpu/kernels/simd.h"
#include "cpu/workspace.h"

namespace colibri::cpu::COLIBRI_ISA {

void run(const Embed& op, Workspace& workspace);
void run(const Matmul& op, Workspace& workspace);
void run(const Scale& op, Workspace& workspace);
void run(const Add& op, Workspace& workspace);
void run(const Clamp& op, Workspace& workspace);
void run(const Gate& op, Workspace& workspace);
void run(const RmsNorm& op, Workspace& workspace);
void run(const LayerNorm& op, Workspace& workspace);
void run(const Rope& op, Workspace& workspace);
void run(const AttnResMix& op, Workspace& workspace);
void run(const KdaConvSilu& op, Workspace& workspace);
void run(const KdaL2Norm& op, Workspace& workspace);
void run(const KdaState& op, Workspace& workspace);
void run(const KdaStep& op, Workspace& workspace);
void run(const KvWrite& op, Workspace& workspace);
void run(const KvClear& op, Workspace& workspace);
void run(const IndexSelect& op, Workspace& workspace);
void run(const Attention& op, Workspace& workspace);
void run(const Route& op, Workspace& workspace);
void run(const MoeBlockBegin& op, Workspace& workspace);
void run(const MoeBlockEnd& op, Workspace& workspace);

// `out` may be `gate` or `up`.
void activate(const Activation& activation, const float* gate, const float* up, Index count,
              float* out);

void decode_row(const MatrixView& matrix, Index row, float* out);
void convert(const MatrixView& source, const MutableMatrixView& target);

// Format 6's rotation, given lattice::rotation_factors. `out` may be `x`.
void rotate(const float* x, std::span<const float> factors, float* out);
void encode_lattice_row(const float* rotated, Index cols, std::uint8_t* out);

inline Index first_position(const Position& position) {
  return *position.start.row<std::int32_t>(0) + position.first_row;
}

inline Index checked_start(const char* operation, const Position& position, Index rows,
                           Index capacity) {
  const Index start = first_position(position);
  require(start >= 0 && start + rows <= capacity, operation, "positions within a cache of ",
          capacity, ", got ", rows, " from ", start);
  return start;
}

}  // namespace colibri::cpu::COLIBRI_ISA
