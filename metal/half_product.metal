// Fast products of 4-bit and 8-bit weights with a few inputs, at the speed of memory.
//
// A lane takes a group of 32 columns at a time. Its codes and inputs are halves, multiplied two to
// an instruction and added up eight deep; the groups are then summed in float32.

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
  float sums[cb_half_rows];
};

// With the format and the alignment known, the loop has no branch to keep its loads apart.
template <uint kFormat, bool kAligned>
inline void cb_add_groups(constant CbMatrix& matrix, uint lane, thread CbHalfTile& tile) {
  uint groups = matrix.cols / 32;
#pragma unroll 1
  for (uint group = lane; group < groups; group += cb_lanes) {
    uint4 x[4];
#pragma unroll
    for (uint run = 0; run < 4; ++run) {
      x[run] = tile.halves[run * groups + group];
    }
#pragma unroll
    for (uint i = 0; i < cb_half_rows; ++i) {
      CbRow row = tile.rows[i];
      row.aligned = kAligned;
      float scale = cb_scale_at(kFormat, matrix, row, 32 * group) * tile.scales[group];
      tile.sums[i] = fma(cb_half_dot(kFormat, row, group, x), scale, tile.sums[i]);
    }
  }
}

template <bool kAligned>
inline void cb_sum_half_tile(constant CbMatrix& matrix, uint lane, thread CbHalfTile& tile) {
  switch (matrix.format) {
    case cb_int8_row:
      return cb_add_groups<cb_int8_row, kAligned>(matrix, lane, tile);
    case cb_int4_row:
      return cb_add_groups<cb_int4_row, kAligned>(matrix, lane, tile);
    case cb_int4_grouped:
      return cb_add_groups<cb_int4_grouped, kAligned>(matrix, lane, tile);
    case cb_mxfp4:
      return cb_add_groups<cb_mxfp4, kAligned>(matrix, lane, tile);
    case cb_fp8:
      return cb_add_groups<cb_fp8, kAligned>(matrix, lane, tile);
    case cb_q8:
      return cb_add_groups<cb_q8, kAligned>(matrix, lane, tile);
    default:
      return cb_add_groups<cb_q4, kAligned>(matrix, lane, tile);
  }
}

kernel void cb_half_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device float* out [[buffer(5)]], device const CbExpert* table [[buffer(6)]],
    device const float* scales [[buffer(8)]], uint group [[threadgroup_position_in_grid]],
    uint simd_id [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  CbShare share = cb_share(args, group, simd_id, args.gated != 0u ? 1 : cb_half_rows);
  CbRow first;
  if (share.first_row >= args.matrix.rows ||
      !cb_find_matrix(args, weights, table, ids, share.item, first)) {
    return;
  }
  CbHalfTile tile;
  ulong first_group = ulong(share.item / args.inputs_per_row) * (args.matrix.cols / 32);
  tile.halves = halves + 4 * first_group;
  tile.scales = scales + first_group;
#pragma unroll
  for (uint i = 0; i < cb_half_rows; ++i) {
    tile.rows[i] = cb_paired_row(args, first, share.first_row, i, 1);
    tile.sums[i] = 0.0f;
  }
  if (first.aligned) {
    cb_sum_half_tile<true>(args.matrix, lane, tile);
  } else {
    cb_sum_half_tile<false>(args.matrix, lane, tile);
  }

  float unit = cb_code_unit(args.matrix.format);
  float own = cb_join_lanes(tile.sums[0]) * unit;
  float paired = cb_join_lanes(tile.sums[1]) * unit;
  if (lane != 0) {
    return;
  }
  out += ulong(share.item) * args.out_stride + share.first_row;
  out[0] = args.gated != 0u ? cb_activate(args.activation, own, paired) : own;
  if (args.gated == 0u && share.first_row + 1 < args.matrix.rows) {
    out[1] = paired;
  }
}
