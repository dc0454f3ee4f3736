// metal/matrix_units.metal on tensor cores. That file says what each name means.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

// Lane l has columns 2 (l % 4) and the next of row l / 4, in each of four parts of 8 by 8.
struct CbOperand {
  uint parts[4];
};

struct CbSums {
  float parts[2][2][2];  // by the half of the columns, the half of the rows, and the column
};

// The rows are shuffled by the run, so that lanes that store runs of one row meet different banks.
MSL_INLINE uint cb_panel_place(uint rows, uint row, uint run) {
  return run * rows + (row ^ (run % 4 * 2 + run / 4 % 2));
}

// Lanes 8p to 8p + 7 name the rows of part p.
MSL_INLINE CbOperand load_parts(const uint4* cell) {
  CbOperand operand;
  uint* parts = operand.parts;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(static_cast<uint>(__cvta_generic_to_shared(cell)))
               : "memory");
  return operand;
}

MSL_INLINE CbOperand cb_load_left(const uint4* panel, uint rows, uint first_row, uint first_run,
                                  uint lane) {
  return load_parts(panel + first_row + cb_panel_place(rows, lane % 16, first_run + lane / 16));
}

MSL_INLINE CbOperand cb_load_right(const uint4* panel, uint rows, uint first_row, uint first_run,
                                   uint lane) {
  const uint row = lane / 16 * 8 + lane % 8;
  return load_parts(panel + first_row + cb_panel_place(rows, row, first_run + lane / 8 % 2));
}

MSL_INLINE void cb_clear_sums(CbSums& sums) {
  sums = {};
}

MSL_INLINE void cb_multiply_add(const CbOperand& left, const CbOperand& right, CbSums& sums) {
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    auto& [upper, lower] = sums.parts[side];
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(left.parts[0]), "r"(left.parts[1]), "r"(left.parts[2]), "r"(left.parts[3]),
          "r"(right.parts[2 * side]), "r"(right.parts[2 * side + 1]));
  }
}

MSL_INLINE void cb_scale_rows(CbSums& sums, const float* factors, uint lane) {
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    const uint row = i / 2 % 2 * 8 + lane / 4;
    sums.parts[i / 4][i / 2 % 2][i % 2] *= factors[row * 8 + row % 8];
  }
}

MSL_INLINE void cb_store_sums(const CbSums& sums, float* out, uint stride, uint lane) {
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    const float* pair = sums.parts[i / 2][i % 2];
    float* place = out + (i % 2 * 8 + lane / 4) * stride + i / 2 * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(place) = float2(pair[0], pair[1]);
  }
}

}  // namespace msl
