// Fast products of 4-bit and 8-bit weights with one input, at the speed of memory.
//
// A lane takes a group of 32 columns at a time. Its codes and inputs are halves, multiplied two to
// an instruction and added up eight deep; the groups are then summed in float32. Up to four
// simdgroups share the groups of their rows.

constant uint cb_half_side = cb_half_rows / 2;

inline half2 cb_add_pairs(CbCodePairs codes, uint4 x, half2 sum) {
  sum = fma(codes.pairs[0], as_type<half2>(x.x), sum);
  sum = fma(codes.pairs[1], as_type<half2>(x.y), sum);
  sum = fma(codes.pairs[2], as_type<half2>(x.z), sum);
  return fma(codes.pairs[3], as_type<half2>(x.w), sum);
}

// A group's codes times its four runs of x, before any scale.
inline float cb_half_dot(uint format, CbRow row, uint group, thread const uint4* x) {
  CbCodePairs runs[4];
  uint nan_marks = 0;
  if (cb_has_byte_codes(format)) {
    uint4 low = cb_load_16_bytes(row, 2 * group);
    uint4 high = cb_load_16_bytes(row, 2 * group + 1);
    runs[0] = cb_unpack_bytes(format, low.x, low.y);
    runs[1] = cb_unpack_bytes(format, low.z, low.w);
    runs[2] = cb_unpack_bytes(format, high.x, high.y);
    runs[3] = cb_unpack_bytes(format, high.z, high.w);
    if (format == cb_fp8) {
      nan_marks = cb_fp8_nan_marks(low.x, low.y) | cb_fp8_nan_marks(low.z, low.w) |
                  cb_fp8_nan_marks(high.x, high.y) | cb_fp8_nan_marks(high.z, high.w);
    }
  } else {
    uint4 words = cb_load_16_bytes(row, group);
    runs[0] = cb_unpack_nibbles(format, words.x);
    runs[1] = cb_unpack_nibbles(format, words.y);
    runs[2] = cb_unpack_nibbles(format, words.z);
    runs[3] = cb_unpack_nibbles(format, words.w);
  }
  half2 zero = as_type<half2>(0u);
  float2 low = float2(cb_add_pairs(runs[1], x[1], cb_add_pairs(runs[0], x[0], zero)));
  float2 high = float2(cb_add_pairs(runs[3], x[3], cb_add_pairs(runs[2], x[2], zero)));
  return cb_nan_if_marked(nan_marks, (low.x + low.y) + (high.x + high.y));
}

// What a lane works on.
struct CbHalfTile {
  CbRow rows[cb_half_rows];
  device const uint4* halves;
  device const float* scales;
  uint first_group;
  uint stride;  // in groups
  float sums[cb_half_rows];
};

// With the format and the alignment known, the loop has no branch to keep its loads apart.
template <uint kFormat, bool kAligned>
inline void cb_add_groups(constant CbMatrix& matrix, thread CbHalfTile& tile) {
  uint groups = matrix.cols / 32;
#pragma unroll 1
  for (uint group = tile.first_group; group < groups; group += tile.stride) {
    uint4 x[4];
#pragma unroll
    for (uint run = 0; run < 4; ++run) {
      x[run] = tile.halves[run * groups + group];
    }
#pragma unroll
    for (uint i = 0; i < cb_half_rows; ++i) {
      CbRow row = tile.rows[i];
      row.aligned = kAligned;
      row.once = true;
      float scale = cb_scale_at(kFormat, matrix, row, 32 * group) * tile.scales[group];
      tile.sums[i] = fma(cb_half_dot(kFormat, row, group, x), scale, tile.sums[i]);
    }
  }
}

template <bool kAligned>
inline void cb_sum_half_tile(constant CbMatrix& matrix, thread CbHalfTile& tile) {
  switch (matrix.format) {
    case cb_int8_row:
      return cb_add_groups<cb_int8_row, kAligned>(matrix, tile);
    case cb_int4_row:
      return cb_add_groups<cb_int4_row, kAligned>(matrix, tile);
    case cb_int4_grouped:
      return cb_add_groups<cb_int4_grouped, kAligned>(matrix, tile);
    case cb_mxfp4:
      return cb_add_groups<cb_mxfp4, kAligned>(matrix, tile);
    case cb_fp8:
      return cb_add_groups<cb_fp8, kAligned>(matrix, tile);
    case cb_q8:
      return cb_add_groups<cb_q8, kAligned>(matrix, tile);
    default:
      return cb_add_groups<cb_q4, kAligned>(matrix, tile);
  }
}

// Rows beyond the end repeat the last, and their results are dropped.
kernel void cb_half_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device float* out [[buffer(5)]], device const CbExpert* table [[buffer(6)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[cb_product_simdgroups * cb_half_rows];
  uint own_rows = args.gated != 0u ? cb_half_side : cb_half_rows;
  uint halvings = args.splits / 2;  // The splits are 1, 2 or 4.
  uint split = simd_id & (args.splits - 1);
  uint group_rows = (cb_product_simdgroups >> halvings) * own_rows;
  uint groups_per_input = cb_ceil_div(args.matrix.rows, group_rows);
  uint input = group / groups_per_input;
  uint first_row = group % groups_per_input * group_rows + (simd_id >> halvings) * own_rows;
  CbHalfTile tile;
  ulong groups_before = ulong(input / args.inputs_per_row) * (args.matrix.cols / 32);
  tile.halves = halves + 4 * groups_before;
  tile.scales = scales + groups_before;
  tile.first_group = split * cb_lanes + lane;
  tile.stride = args.splits * cb_lanes;

  if (args.routed != 0u) {
    cb_await_inputs();
  }
  CbRow first;
  if (!cb_find_matrix(args, weights, table, ids, input, first)) {
    return;
  }
  uint first_byte = 16 * min(tile.first_group, args.matrix.cols / 32 - 1);
#pragma unroll
  for (uint i = 0; i < cb_half_rows; ++i) {
    uint row = first_row + i % cb_half_side;
    tile.rows[i] = cb_paired_row(args, first, row, i / cb_half_side, cb_half_side);
    tile.sums[i] = 0.0f;
    cb_prefetch(tile.rows[i].codes + (cb_has_byte_codes(args.matrix.format) ? 2 : 1) * first_byte);
    cb_prefetch(tile.rows[i].scales);
  }
  uint row = lane / 8;  // that this lane will finish
  float bias = cb_bias(args, biases, ids, input, first_row + row % own_rows, row / own_rows);
  if (args.routed == 0u) {
    cb_await_inputs();
  }
  if (first.aligned) {
    cb_sum_half_tile<true>(args.matrix, tile);
  } else {
    cb_sum_half_tile<false>(args.matrix, tile);
  }

  // A lane hands half of its sums to its partner, twice. Each eight lanes then share one row.
  bool upper = lane >= 16;
  float even = upper ? tile.sums[2] : tile.sums[0];
  float odd = upper ? tile.sums[3] : tile.sums[1];
  even += simd_shuffle_xor(upper ? tile.sums[0] : tile.sums[2], ushort(16));
  odd += simd_shuffle_xor(upper ? tile.sums[1] : tile.sums[3], ushort(16));
  bool is_odd = (lane & 8u) != 0u;
  float own = (is_odd ? odd : even) + simd_shuffle_xor(is_odd ? even : odd, ushort(8));
#pragma unroll
  for (ushort distance = 4; distance > 0; distance /= 2) {
    own += simd_shuffle_xor(own, distance);
  }
  if (args.splits > 1) {
    if (lane % 8 == 0) {
      partials[simd_id * cb_half_rows + row] = own;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = 1; split == 0 && i < args.splits; ++i) {
      own += partials[(simd_id + i) * cb_half_rows + row];
    }
  }
  own = fma(own, cb_code_unit(args.matrix.format), bias);
  float twin = simd_shuffle_xor(own, ushort(16));
  if (split == 0 && lane % 8 == 0 && row < own_rows && first_row + row < args.matrix.rows) {
    out[ulong(input) * args.out_stride + first_row + row] =
        args.gated != 0u ? cb_activate(args.activation, own, twin) : own;
  }
}
