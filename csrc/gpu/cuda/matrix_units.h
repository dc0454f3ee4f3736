// metal/matrix_units.metal on tensor cores. That file says what each name means.
#pragma once

#include "gpu/cuda/register_tiles.h"

namespace msl {

// Lane l has columns 2 (l % 4) and the next of row l / 4, in each of four parts of 8 by 8.
struct CbOperand {
  uint parts[4];
};

struct CbSums {
  float4 sides[2];  // by the half of the columns, as cb_multiply_tile has them
};

constexpr uint cb_room_of_four = 4;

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

MSL_INLINE CbOperand cb_load_right_by_runs(const uint4* panel, uint rows, uint first_row,
                                           uint first_run, uint lane) {
  const uint4* cell = panel + first_row + cb_panel_place(rows, lane % 16, first_run + lane / 16);
  CbOperand operand;
  uint* parts = operand.parts;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(static_cast<uint>(__cvta_generic_to_shared(cell)))
               : "memory");
  return operand;
}

MSL_INLINE void cb_clear_sums(CbSums& sums) {
  sums.sides[0] = sums.sides[1] = float4(0.0f);
}

MSL_INLINE void cb_multiply_add(const CbOperand& left, const CbOperand& right, CbSums& sums) {
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    const uint* rights = right.parts + 2 * side;
    sums.sides[side] =
        cb_multiply_tile(uint4(left.parts[0], left.parts[1], left.parts[2], left.parts[3]),
                         uint2(rights[0], rights[1]), sums.sides[side]);
  }
}

MSL_INLINE void cb_store_factor(float factor, float* factors, uint id) {
  factors[id] = factor;
}

MSL_INLINE void cb_scale_rows(CbSums& sums, const float* factors, uint lane) {
  const float upper = factors[lane / 4 * 8];
  const float lower = factors[lane / 4 * 8 + 64];
  sums.sides[0] *= float4(upper, upper, lower, lower);
  sums.sides[1] *= float4(upper, upper, lower, lower);
}

MSL_INLINE void cb_store_sums(const CbSums& sums, float* out, uint stride, uint lane) {
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    const float4 own = sums.sides[side];
    float* place = out + lane / 4 * stride + side * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(place) = float2(own.x, own.y);
    *reinterpret_cast<float2*>(place + 8 * stride) = float2(own.z, own.w);
  }
}

}  // namespace msl
