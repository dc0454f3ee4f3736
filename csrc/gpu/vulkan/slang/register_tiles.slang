// metal/register_tiles.metal in plain arithmetic. That file says what each name means.
//
// The lanes hold their pairs as tensor cores do, so a device that has those can take over.

uint cb_lane_row(uint lane) {
  return lane / 4;
}

uint cb_lane_pair(uint lane) {
  return lane % 4;
}

uint cb_lane_at(uint row, uint pair) {
  return 4 * row + pair;
}

// The right operand is held transposed.
uint cb_right_of_transpose(uint pair, uint lane) {
  return pair;
}

uint cb_right_of(uint pair) {
  uint row = cb_lane_row(thread_id % 32);
  uint first = simd_shuffle(pair, cb_lane_at(2 * cb_lane_pair(thread_id), row / 2));
  uint second = simd_shuffle(pair, cb_lane_at(2 * cb_lane_pair(thread_id) + 1, row / 2));
  uint shift = row % 2 * 16;
  return ((first >> shift) & 0xFFFFu) | (second >> shift) << 16;
}

// Another lane's pair of a part. Split simdgroups trade all six parts in one round.
float2 pair_from(uint lane, uint parts[6], uint part) {
  uint pair = kIsSplit != 0 ? arena[exchanged(1 + part, (thread_id & ~31u) | lane)]
                            : simd_shuffle(parts[part], lane);
  return float2(as_type<half2>(pair));
}

float4 multiply_tile_plainly(uint4 left, uint2 right, float4 sums) {
  uint parts[6] = {left.x, left.y, left.z, left.w, right.x, right.y};
  if (kIsSplit != 0) {
    [unroll]
    for (uint part = 0; part < 6; ++part) {
      arena[exchanged(1 + part, thread_id)] = parts[part];
    }
    barrier();
  }
  uint row = cb_lane_row(thread_id % 32);
  uint col = 2 * cb_lane_pair(thread_id);
  [loop]
  for (uint pair = 0; pair < 4; ++pair) {
    [unroll]
    for (uint side = 0; side < 2; ++side) {
      float2 upper = pair_from(cb_lane_at(row, pair), parts, 2 * side);
      float2 lower = pair_from(cb_lane_at(row, pair), parts, 2 * side + 1);
      float2 even = pair_from(cb_lane_at(col, pair), parts, 4 + side);
      float2 odd = pair_from(cb_lane_at(col + 1, pair), parts, 4 + side);
      sums = fma(float4(upper.xx, lower.xx), float4(even.x, odd.x, even.x, odd.x), sums);
      sums = fma(float4(upper.yy, lower.yy), float4(even.y, odd.y, even.y, odd.y), sums);
    }
  }
  if (kIsSplit != 0) {
    barrier();
  }
  return sums;
}
