// Products on the matrix units whose operands never leave the lanes' registers. This is Metal's
// version, which the emulator runs too. CUDA has the same names in csrc/gpu/cuda/register_tiles.h.
//
// A part is a matrix of 8 by 8. Each lane holds a pair of it: two neighbouring columns of one row.
// Which pair is the GPU's choice. Apple does not document its own, which is the one that MLX relies
// on, and which the self-check would find to be wrong. All lanes must make each call alike.

inline uint cb_lane_row(uint lane) {
  return lane / 16 * 4 + lane / 2 % 4;
}

inline uint cb_lane_pair(uint lane) {
  return lane / 8 % 2 * 2 + lane % 2;
}

// Each bit of the row and of the pair is one bit of the lane.
inline ushort cb_lane_at(uint row, uint pair) {
  return ushort(row / 4 * 16 + pair / 2 * 8 + row % 4 * 2 + pair % 2);
}

// A part of a right operand, from a pair of halves of its transpose.
inline uint cb_right_of_transpose(uint pair, uint lane) {
  uint row = cb_lane_row(lane);
  uint first = simd_shuffle(pair, cb_lane_at(2 * cb_lane_pair(lane), row / 2));
  uint second = simd_shuffle(pair, cb_lane_at(2 * cb_lane_pair(lane) + 1, row / 2));
  uint shift = row % 2 * 16;
  return ((first >> shift) & 0xFFFFu) | (second >> shift) << 16;
}

// The same, from a pair of halves of the part itself.
inline uint cb_right_of(uint pair) {
  return pair;
}

inline void cb_fill_part(uint pair, thread simdgroup_half8x8& part) {
  half2 halves = as_type<half2>(pair);
  part.thread_elements()[0] = halves.x;
  part.thread_elements()[1] = halves.y;
}

inline float2 cb_multiply_parts(uint left, uint right, float2 sums) {
  simdgroup_half8x8 left_part;
  simdgroup_half8x8 right_part;
  simdgroup_float8x8 sums_part;
  cb_fill_part(left, left_part);
  cb_fill_part(right, right_part);
  sums_part.thread_elements()[0] = sums.x;
  sums_part.thread_elements()[1] = sums.y;
  simdgroup_multiply_accumulate(sums_part, left_part, right_part, sums_part);
  return float2(sums_part.thread_elements()[0], sums_part.thread_elements()[1]);
}

// [16, 16] times [16, 8], added to `sums`. The parts of `left` are its upper and lower left, then
// its upper and lower right. Those of `right` and the pairs of `sums` are the upper and the lower.
inline float4 cb_multiply_tile(uint4 left, uint2 right, float4 sums) {
  float2 upper = cb_multiply_parts(left.x, right.x, float2(sums.x, sums.y));
  float2 lower = cb_multiply_parts(left.y, right.x, float2(sums.z, sums.w));
  upper = cb_multiply_parts(left.z, right.y, upper);
  lower = cb_multiply_parts(left.w, right.y, lower);
  return float4(upper.x, upper.y, lower.x, lower.y);
}
