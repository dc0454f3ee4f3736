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
inline float cb_half_dot(uint format, uint4 first, uint4 second, thread const uint4* x) {
  CbCodePairs runs[4];
  uint nan_marks = 0;
  if (cb_has_byte_codes(format)) {
    runs[0] = cb_unpack_bytes(format, first.x, first.y);
    runs[1] = cb_unpack_bytes(format, first.z, first.w);
    runs[2] = cb_unpack_bytes(format, second.x, second.y);
    runs[3] = cb_unpack_bytes(format, second.z, second.w);
    if (format == cb_fp8) {
      nan_marks = cb_fp8_nan_marks(first.x, first.y) | cb_fp8_nan_marks(first.z, first.w) |
                  cb_fp8_nan_marks(second.x, second.y) | cb_fp8_nan_marks(second.z, second.w);
    }
  } else {
    runs[0] = cb_unpack_nibbles(format, first.x);
    runs[1] = cb_unpack_nibbles(format, first.y);
    runs[2] = cb_unpack_nibbles(format, first.z);
    runs[3] = cb_unpack_nibbles(format, first.w);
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
  uint input;
  uint first_row;
  uint own_rows;  // of the result
  uint split;
  float bias;  // of the row that this lane will finish
};

// With the format and the alignment known, the loop has no branch to keep its loads apart.
template <uint kFormat, bool kAligned>
inline void cb_add_groups(constant CbMatrix& matrix, thread CbHalfTile& tile) {
  uint groups = matrix.cols / 32;
#pragma unroll 1
  for (uint group = tile.first_group; group < groups; group += tile.stride) {
    uint4 codes[8];
    cb_fetch_codes<kFormat>(tile.rows, kAligned, group, codes);
    uint4 x[4];
    uint loaded = 0;
#pragma unroll
    for (uint run = 0; run < 4; ++run) {
      x[run] = tile.halves[run * groups + group];
      loaded ^= x[run].x;
    }
    float scales[cb_half_rows];
#pragma unroll
    for (uint i = 0; i < cb_half_rows; ++i) {
      scales[i] = cb_scale_at(kFormat, matrix, tile.rows[i], 32 * group) * tile.scales[group];
      loaded ^= cb_mark_of_loads(codes[2 * i]) ^ cb_mark_of_loads(codes[2 * i + 1]);
      loaded ^= as_type<uint>(scales[i]);
    }
    x[0].x = cb_after_loads(loaded, x[0].x);
    x[2].x = cb_after_loads(loaded, x[2].x);
#pragma unroll
    for (uint i = 0; i < cb_half_rows; ++i) {
      float dot = cb_half_dot(kFormat, codes[2 * i], codes[2 * i + 1], x);
      tile.sums[i] = fma(dot, scales[i], tile.sums[i]);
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

// The sum of a side's 16 products. x: the four runs of its piece.
inline float cb_side_dot(CbCodePairs first, CbCodePairs second, thread const uint4* x, uint side) {
  half2 zero = as_type<half2>(0u);
  float2 sums = float2(cb_add_pairs(second, x[2 + side], cb_add_pairs(first, x[side], zero)));
  return sums.x + sums.y;
}

// A lane takes a piece in place of a group. Offsets meet the sums of the inputs, which rows share.
template <uint kFormat>
inline void cb_add_pieces(constant CbMatrix& matrix, thread CbHalfTile& tile) {
  uint groups = matrix.cols / 32;
  half2 one = as_type<half2>(0x3C003C00u);
  CbCodePairs ones = {{one, one, one, one}};
#pragma unroll 1
  for (uint piece = tile.first_group; piece < groups; piece += tile.stride) {
    CbPiece pieces[cb_half_rows];
    cb_fetch_pieces<kFormat>(matrix, tile.rows, piece, pieces);
    uint4 x[4];
    float x_scales[2];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      CbRunPlace place = cb_run_place(kFormat, piece, i);
      x[i] = tile.halves[place.run * groups + place.group];
      x_scales[i % 2] = tile.scales[place.group];
    }
    uint loaded = as_type<uint>(x_scales[0]) ^ as_type<uint>(x_scales[1]);
    x[0].x = cb_after_loads(loaded, x[0].x);
    x[1].x = cb_after_loads(loaded, x[1].x);
#pragma unroll
    for (uint i = 0; i < 2 * cb_half_rows; ++i) {
      uint side = i % 2;
      CbPiece own = pieces[i / 2];
      float2 factors = cb_side_factors(kFormat, matrix, own.header, piece, side);
      float dot = cb_side_dot(cb_side_codes(kFormat, own.slices[0], piece, side),
                              cb_side_codes(kFormat, own.slices[1], piece, side), x, side);
      thread float& sum = tile.sums[i / 2];
      sum = fma(dot, factors.x * x_scales[side], sum);
      if (cb_has_offsets(kFormat)) {
        sum = fma(factors.y, cb_side_dot(ones, ones, x, side) * x_scales[side], sum);
      }
    }
  }
}

inline void cb_sum_half_pieces(constant CbMatrix& matrix, thread CbHalfTile& tile) {
  switch (cb_piece_format(matrix.format)) {
    case cb_q4_k:
      return cb_add_pieces<cb_q4_k>(matrix, tile);
    case cb_q5_k:
      return cb_add_pieces<cb_q5_k>(matrix, tile);
    case cb_q6_k:
      return cb_add_pieces<cb_q6_k>(matrix, tile);
    case cb_iq4_xs:
      return cb_add_pieces<cb_iq4_xs>(matrix, tile);
    case cb_affine4:
      return cb_add_pieces<cb_affine4>(matrix, tile);
    default:
      return cb_add_pieces<cb_affine8>(matrix, tile);
  }
}

// All of a tile that does not depend on the router.
inline CbHalfTile cb_half_tile(constant CbProductArguments& args, device const uint4* halves,
                               device const float* scales, uint group, uint simd_id, uint lane) {
  CbHalfTile tile = {};
  tile.own_rows = args.gated != 0u ? cb_half_side : cb_half_rows;
  uint halvings = args.splits / 2;  // The splits are 1, 2 or 4.
  tile.split = simd_id & (args.splits - 1);
  uint group_rows = (cb_product_simdgroups >> halvings) * tile.own_rows;
  uint groups_per_input = cb_ceil_div(args.matrix.rows, group_rows);
  tile.input = group / groups_per_input;
  tile.first_row = group % groups_per_input * group_rows + (simd_id >> halvings) * tile.own_rows;
  ulong groups_before = ulong(tile.input / args.inputs_per_row) * (args.matrix.cols / 32);
  tile.halves = halves + 4 * groups_before;
  tile.scales = scales + groups_before;
  tile.first_group = tile.split * cb_lanes + lane;
  tile.stride = args.splits * cb_lanes;
  return tile;
}

// Also asks for their first bytes. False if the expert is not in memory. Rows beyond the end repeat
// the last, and their results are dropped.
template <bool kInBlocks>
inline bool cb_find_half_rows(constant CbProductArguments& args, device const uchar* weights,
                              device const CbExpert* table, device const uint* ids,
                              device const float* biases, uint lane, thread CbHalfTile& tile) {
  CbRow first;
  if (!cb_find_matrix(args, weights, table, ids, tile.input, first)) {
    return false;
  }
  first.once = true;
  uint format = args.matrix.format;
  uint group_bytes = kInBlocks                   ? cb_piece_bytes(cb_piece_format(format))
                     : cb_has_byte_codes(format) ? 32
                                                 : 16;
  uint first_byte = group_bytes * min(tile.first_group, args.matrix.cols / 32 - 1);
#pragma unroll
  for (uint i = 0; i < cb_half_rows; ++i) {
    uint row = tile.first_row + i % cb_half_side;
    tile.rows[i] = cb_paired_row(args, first, row, i / cb_half_side, cb_half_side);
    cb_prefetch(tile.rows[i].codes + first_byte);
    // Without a plane of scales, every thread would ask for one line, and they would queue for it.
    if (!kInBlocks || args.matrix.scale_stride != 0u) {
      cb_prefetch(tile.rows[i].scales +
                  (kInBlocks && lane % 2 == 1 ? args.matrix.bias_distance : 0));
    }
  }
  uint row = lane / 8;
  tile.bias = cb_bias(args, biases, ids, tile.input, tile.first_row + row % tile.own_rows,
                      row / tile.own_rows);
  return true;
}

inline void cb_finish_half_tile(constant CbProductArguments& args, thread const CbHalfTile& tile,
                                uint simd_id, uint lane, threadgroup float* partials,
                                device float* out) {
  uint row = lane / 8;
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
    for (uint i = 1; tile.split == 0 && i < args.splits; ++i) {
      own += partials[(simd_id + i) * cb_half_rows + row];
    }
  }
  own = fma(own, cb_code_unit(args.matrix.format), tile.bias);
  float twin = simd_shuffle_xor(own, ushort(16));
  if (tile.split == 0 && lane % 8 == 0 && row < tile.own_rows &&
      tile.first_row + row < args.matrix.rows) {
    out[ulong(tile.input) * args.out_stride + tile.first_row + row] =
        args.gated != 0u ? cb_activate(args.activation, own, twin) : own;
  }
}

kernel void cb_half_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device float* out [[buffer(5)]], device const CbExpert* table [[buffer(6)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[cb_product_simdgroups * cb_half_rows];
  CbHalfTile tile = cb_half_tile(args, halves, scales, group, simd_id, lane);
  if (args.routed != 0u) {
    cb_await_inputs();
  }
  if (!cb_find_half_rows<false>(args, weights, table, ids, biases, lane, tile)) {
    return;
  }
  if (args.routed == 0u) {
    cb_await_inputs();
  }
  if (tile.rows[0].aligned) {
    cb_sum_half_tile<true>(args.matrix, tile);
  } else {
    cb_sum_half_tile<false>(args.matrix, tile);
  }
  cb_finish_half_tile(args, tile, simd_id, lane, partials, out);
}

// Only for the formats that are in pieces.
kernel void cb_half_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device float* out [[buffer(5)]], device const CbExpert* table [[buffer(6)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[cb_product_simdgroups * cb_half_rows];
  CbHalfTile tile = cb_half_tile(args, halves, scales, group, simd_id, lane);
  if (args.routed != 0u) {
    cb_await_inputs();
  }
  if (!cb_find_half_rows<true>(args, weights, table, ids, biases, lane, tile)) {
    return;
  }
  if (args.routed == 0u) {
    cb_await_inputs();
  }
  cb_sum_half_pieces(args.matrix, tile);
  cb_finish_half_tile(args, tile, simd_id, lane, partials, out);
}
