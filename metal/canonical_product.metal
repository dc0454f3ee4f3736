// Products in the canonical order: of every 256 columns, lane l owns 8l to 8l + 7.

inline float cb_add_products(float4 weights, float4 x, float sum) {
  sum = fma(weights.x, x.x, sum);
  sum = fma(weights.y, x.y, sum);
  sum = fma(weights.z, x.z, sum);
  return fma(weights.w, x.w, sum);
}

// What a lane works on. Its partial sum for an input and a row is sums[input * kRows + row].
template <uint kRows, uint kInputs>
struct CbTile {
  CbRow rows[kRows];
  device const float* inputs[kInputs];
  float sums[kInputs * kRows];
};

inline float4 cb_four_inputs(device const float* x, bool aligned) {
  return aligned ? cb_load4(x) : float4(x[0], x[1], x[2], x[3]);
}

// weights: a run of each row. `aligned` is said of the inputs.
template <uint kRows, uint kInputs>
inline void cb_add_weights(thread const CbRun* weights, uint run, bool aligned,
                           thread CbTile<kRows, kInputs>& tile) {
#pragma unroll
  for (uint input = 0; input < kInputs; ++input) {
    float4 low = cb_four_inputs(tile.inputs[input] + 8 * run, aligned);
    float4 high = cb_four_inputs(tile.inputs[input] + 8 * run + 4, aligned);
#pragma unroll
    for (uint row = 0; row < kRows; ++row) {
      thread float& sum = tile.sums[input * kRows + row];
      sum = cb_add_products(weights[row].high, high, cb_add_products(weights[row].low, low, sum));
    }
  }
}

template <uint kRows, uint kInputs>
inline void cb_add_run(uint format, constant CbMatrix& matrix, device const uint* codebook,
                       uint run, thread CbTile<kRows, kInputs>& tile) {
  CbRun weights[kRows];
#pragma unroll
  for (uint row = 0; row < kRows; ++row) {
    weights[row] = cb_weight_run(format, matrix, tile.rows[row], run, codebook);
  }
  cb_add_weights(weights, run, true, tile);
}

template <uint kFormat, uint kRows, uint kInputs>
inline void cb_add_runs(constant CbMatrix& matrix, device const uint* codebook, uint lane,
                        thread CbTile<kRows, kInputs>& tile) {
  uint runs = matrix.cols / 8;
  uint run = lane;
  // A single row needs several loads in flight to hide their latency; a tile has enough already.
  for (; kInputs == 1 && run + 3 * cb_lanes < runs; run += 4 * cb_lanes) {
#pragma unroll
    for (uint step = 0; step < 4; ++step) {
      cb_add_run(kFormat, matrix, codebook, run + step * cb_lanes, tile);
    }
  }
#pragma unroll 1
  for (; run < runs; run += cb_lanes) {
    cb_add_run(kFormat, matrix, codebook, run, tile);
  }
}

// A weight at a time, for formats, shapes and addresses that have no vector loads.
template <uint kRows, uint kInputs>
inline void cb_add_irregular(constant CbMatrix& matrix, uint lane,
                             thread CbTile<kRows, kInputs>& tile) {
  for (uint col = 8 * lane; col < matrix.cols; col += col % 8 == 7 ? 8 * cb_lanes - 7 : 1) {
#pragma unroll
    for (uint row = 0; row < kRows; ++row) {
      float weight = cb_weight_at(matrix, tile.rows[row], col);
#pragma unroll
      for (uint input = 0; input < kInputs; ++input) {
        thread float& sum = tile.sums[input * kRows + row];
        sum = fma(weight, tile.inputs[input][col], sum);
      }
    }
  }
}

template <uint kRows, uint kInputs>
inline void cb_add_blocks(constant CbProductArguments& args, device const uint* codebook, uint lane,
                          thread CbTile<kRows, kInputs>& tile) {
#pragma unroll 1
  for (uint run = lane; run < args.matrix.cols / 8; run += cb_lanes) {
    CbRun weights[kRows];
    cb_decode_runs<kRows>(args.matrix, tile.rows, run, codebook, weights);
    cb_add_weights(weights, run, args.regular != 0u, tile);
  }
}

template <bool kInBlocks, uint kRows, uint kInputs>
inline void cb_sum_tile(constant CbProductArguments& args, device const uint* codebook, uint lane,
                        thread CbTile<kRows, kInputs>& tile) {
#pragma unroll
  for (uint i = 0; i < kInputs * kRows; ++i) {
    tile.sums[i] = 0.0f;
  }
  if (kInBlocks) {
    return cb_add_blocks(args, codebook, lane, tile);
  }
  if (args.regular == 0u) {
    return cb_add_irregular(args.matrix, lane, tile);
  }
  switch (args.matrix.format) {
    case cb_f32:
      return cb_add_runs<cb_f32>(args.matrix, codebook, lane, tile);
    case cb_bf16:
      return cb_add_runs<cb_bf16>(args.matrix, codebook, lane, tile);
    case cb_f16:
      return cb_add_runs<cb_f16>(args.matrix, codebook, lane, tile);
    case cb_int8_row:
      return cb_add_runs<cb_int8_row>(args.matrix, codebook, lane, tile);
    case cb_int4_row:
      return cb_add_runs<cb_int4_row>(args.matrix, codebook, lane, tile);
    case cb_int4_grouped:
      return cb_add_runs<cb_int4_grouped>(args.matrix, codebook, lane, tile);
    case cb_lattice:
      return cb_add_runs<cb_lattice>(args.matrix, codebook, lane, tile);
    case cb_mxfp4:
      return cb_add_runs<cb_mxfp4>(args.matrix, codebook, lane, tile);
    case cb_fp8:
      return cb_add_runs<cb_fp8>(args.matrix, codebook, lane, tile);
    case cb_q8:
      return cb_add_runs<cb_q8>(args.matrix, codebook, lane, tile);
    default:
      return cb_add_runs<cb_q4>(args.matrix, codebook, lane, tile);
  }
}

constant uint cb_few_rows = 1024;

inline CbTile<1, 1> cb_single_tile(constant CbProductArguments& args, device const float* x,
                                   CbShare share) {
  CbTile<1, 1> tile = {};
  tile.inputs[0] = x + ulong(share.item / args.inputs_per_row) * args.x_stride;
  return tile;
}

// Asks for the first `bytes` of the row. False if its expert is not in memory.
inline bool cb_find_row(constant CbProductArguments& args, device const uchar* weights,
                        device const CbExpert* table, device const uint* ids, CbShare share,
                        uint bytes, uint lane, thread CbRow& row) {
  if (!cb_find_matrix(args, weights, table, ids, share.item, row)) {
    return false;
  }
  row = cb_row_after(row, args.matrix, min(share.first_row, args.matrix.rows - 1));
  for (uint byte = 128 * lane; byte < bytes; byte += 128 * cb_lanes) {
    cb_prefetch(row.codes + byte);
  }
  return true;
}

template <bool kInBlocks>
inline void cb_multiply_row(constant CbProductArguments& args, device const uint* ids,
                            device const uint* codebook, device float* out,
                            device const float* biases, CbShare share, uint lane,
                            thread CbTile<1, 1>& tile) {
  if (share.first_row >= args.matrix.rows) {
    return;
  }
  cb_sum_tile<kInBlocks>(args, codebook, lane, tile);
  float sum = cb_join_lanes(tile.sums[0]);
  if (lane == 0) {
    out[ulong(share.item) * args.out_stride + share.first_row] =
        sum + cb_bias(args, biases, ids, share.item, share.first_row, 0);
  }
}

// For a few inputs: a simdgroup makes one result.
kernel void cb_product(
    constant CbProductArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  CbShare share = cb_share(args, group, simd_id, 1);
  CbTile<1, 1> tile = cb_single_tile(args, x, share);
  // A router has so few rows that nothing else would hide the wait for each piece of one.
  bool is_small =
      args.routed == 0u && args.matrix.rows <= cb_few_rows && args.matrix.format == cb_bf16;
  uint bytes = is_small ? 2 * args.matrix.cols : 0u;
  if (args.routed != 0u) {
    cb_await_inputs();
  }
  if (!cb_find_row(args, weights, table, ids, share, bytes, lane, tile.rows[0])) {
    return;
  }
  if (args.routed == 0u) {
    cb_await_inputs();
  }
  cb_multiply_row<false>(args, ids, codebook, out, biases, share, lane, tile);
}

kernel void cb_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  CbShare share = cb_share(args, group, simd_id, 1);
  CbTile<1, 1> tile = cb_single_tile(args, x, share);
  uint bytes = args.row_bytes;  // The decoder's branches keep its loads apart.
  if (args.routed != 0u) {
    cb_await_inputs();
  }
  if (!cb_find_row(args, weights, table, ids, share, bytes, lane, tile.rows[0])) {
    return;
  }
  if (args.routed == 0u) {
    cb_await_inputs();
  }
  cb_multiply_row<true>(args, ids, codebook, out, biases, share, lane, tile);
}

// The canonical butterfly of 32 sums at once. At each step a lane hands half of its sums to its
// partner, so it takes 31 shuffles and not 160, and lane l is left with sum l.
inline float cb_join_each(thread float* sums, uint lane) {
#pragma unroll
  for (uint step = 0; step < 5; ++step) {
    uint distance = 16u >> step;
    bool upper = (lane & distance) != 0u;
#pragma unroll
    for (uint i = 0; i < 16; ++i) {
      if (i < distance) {
        float kept = upper ? sums[i + distance] : sums[i];
        float handed = upper ? sums[i] : sums[i + distance];
        sums[i] = kept + simd_shuffle_xor(handed, ushort(distance));
      }
    }
  }
  return sums[0];
}

// For many inputs. Rows and inputs beyond the end repeat a valid one, and their results are
// dropped.
template <bool kInBlocks>
inline void cb_multiply_canonical_tile(constant CbProductArguments& args, device const float* x,
                                       device const uchar* weights, device const uint* ids,
                                       device const uint* codebook, device float* out,
                                       device const CbExpert* table, device const uint* gathered,
                                       device const float* biases, CbShare share, uint lane) {
  uint first_input = cb_tile_input(args, gathered, share.item, 0);
  CbRow first;
  if (share.first_row >= args.matrix.rows || first_input == cb_no_input ||
      !cb_find_matrix(args, weights, table, ids, first_input, first)) {
    return;
  }
  CbTile<cb_tile_rows, cb_tile_inputs> tile;
#pragma unroll
  for (uint row = 0; row < cb_tile_rows; ++row) {
    tile.rows[row] =
        cb_row_after(first, args.matrix, min(share.first_row + row, args.matrix.rows - 1));
  }
#pragma unroll
  for (uint place = 0; place < cb_tile_inputs; ++place) {
    uint input = cb_tile_input(args, gathered, share.item, place);
    input = input == cb_no_input ? first_input : input;
    tile.inputs[place] = x + ulong(input / args.inputs_per_row) * args.x_stride;
  }
  cb_sum_tile<kInBlocks>(args, codebook, lane, tile);

  float sum = cb_join_each(tile.sums, lane);
  uint input = cb_tile_input(args, gathered, share.item, lane / cb_tile_rows);
  uint row = share.first_row + lane % cb_tile_rows;
  if (input != cb_no_input && row < args.matrix.rows) {
    out[ulong(input) * args.out_stride + row] = sum + cb_bias(args, biases, ids, input, row, 0);
  }
}

kernel void cb_tiled_product(
    constant CbProductArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* biases [[buffer(9)]], uint group [[threadgroup_position_in_grid]],
    uint simd_id [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  cb_multiply_canonical_tile<false>(args, x, weights, ids, codebook, out, table, gathered, biases,
                                    cb_share(args, group, simd_id, cb_tile_rows), lane);
}

kernel void cb_tiled_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* biases [[buffer(9)]], uint group [[threadgroup_position_in_grid]],
    uint simd_id [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  cb_multiply_canonical_tile<true>(args, x, weights, ids, codebook, out, table, gathered, biases,
                                   cb_share(args, group, simd_id, cb_tile_rows), lane);
}
