// metal/register_tiles.metal on tensor cores. That file says what each name means.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

MSL_INLINE uint cb_lane_row(uint lane) {
  return lane / 4;
}

MSL_INLINE uint cb_lane_pair(uint lane) {
  return lane % 4;
}

MSL_INLINE ushort cb_lane_at(uint row, uint pair) {
  return 4 * row + pair;
}

// Tensor cores take the right operand transposed.
MSL_INLINE uint cb_right_of_transpose(uint pair, uint) {
  return pair;
}

MSL_INLINE uint cb_right_of(uint pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
// Turing's tensor cores take half as many columns at once.
MSL_INLINE float4 multiply_eight(uint upper, uint lower, uint right, float4 sums) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(upper), "r"(lower), "r"(right));
  return sums;
}

MSL_INLINE float4 cb_multiply_tile(uint4 left, uint2 right, float4 sums) {
  return multiply_eight(left.z, left.w, right.y, multiply_eight(left.x, left.y, right.x, sums));
}
#else
MSL_INLINE float4 cb_multiply_tile(uint4 left, uint2 right, float4 sums) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
  return sums;
}
#endif

}  // namespace msl
