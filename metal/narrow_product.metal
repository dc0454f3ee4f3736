// Fast products with 8 or 16 inputs at a time, at the speed of memory.
//
// The weights go from memory to the matrix units through registers alone. A simdgroup takes two
// tiles of 16 rows: the second is the next 16, or the same rows of `up`. Four lanes share a row,
// and each has one of a step's four groups. A half has a narrow range, so a row's step is first
// divided by a power of two that suits it. Up to eight simdgroups share the steps of their rows.

constant uint cb_narrow_stride = cb_narrow_rows + 4;  // padded, to spread inputs over the banks
constant uint cb_narrow_partials = cb_narrow_simdgroups * cb_narrow_inputs * cb_narrow_stride;
constant uint cb_most_unit_bits = 253u << 23;  // 2^126, whose inverse is still a normal float

// What a lane works on. Inputs come in eights, and rows in two tiles of two parts each.
template <uint kEights>
struct CbNarrowTile {
  CbRow rows[4];
  device const uint4* halves;
  device const float* scales;
  uint fed[kEights];        // the first group of the input that this lane fetches
  uint summed[kEights][2];  // and of those whose sums it holds
  float4 sums[kEights][2];  // by the tile of the rows
};

// A step of each eight. Beyond the last group it is zeros, so that any weights will do there.
template <uint kEights>
struct CbNarrowInputs {
  uint4 runs[4][kEights];
  float2 scales[kEights];
};

template <uint kFormat, uint kEights>
inline CbNarrowInputs<kEights> cb_fetch_inputs(thread const CbNarrowTile<kEights>& tile,
                                               uint groups, uint group) {
  CbNarrowInputs<kEights> inputs = {};
#pragma unroll
  for (uint eight = 0; eight < kEights; ++eight) {
    if (group < groups) {
      CbRunPlace first = cb_run_place(kFormat, group, 0);
      device const uint4* halves =
          tile.halves + (4 * ulong(tile.fed[eight]) + (first.run * groups + first.group));
#pragma unroll
      for (uint run = 0; run < 4; ++run) {
        CbRunPlace further = cb_run_place(kFormat, 0, run);
        inputs.runs[run][eight] = halves[further.run * groups + further.group];
      }
    }
    inputs.scales[eight] = float2(tile.scales[tile.summed[eight][0] + group / 4 * 4],
                                  tile.scales[tile.summed[eight][1] + group / 4 * 4]);
  }
  return inputs;
}

// The power of two at or below the largest magnitude of the lanes that share a row.
inline float cb_step_unit(uint largest) {
  largest = max(largest, simd_shuffle_xor(largest, cb_lane_at(0, 1)));
  largest = max(largest, simd_shuffle_xor(largest, cb_lane_at(0, 2)));
  return as_type<float>(min(max(largest & 0x7F800000u, cb_least_unit_bits), cb_most_unit_bits));
}

inline float cb_inverse_unit(float unit) {
  return as_type<float>(0x7F000000u - as_type<uint>(unit));
}

// weights: a run of each row. inputs: the same run of each eight. sums: [eights, 2 tiles].
template <uint kEights>
inline void cb_multiply_run(thread const uint4* weights, thread const uint4* inputs, uint lane,
                            thread float4* sums) {
#pragma unroll
  for (uint eight = 0; eight < kEights; ++eight) {
    uint4 x = inputs[eight];
    uint2 first = uint2(cb_right_of_transpose(x.x, lane), cb_right_of_transpose(x.y, lane));
    uint2 second = uint2(cb_right_of_transpose(x.z, lane), cb_right_of_transpose(x.w, lane));
#pragma unroll
    for (uint tile = 0; tile < 2; ++tile) {
      uint4 upper = weights[2 * tile];
      uint4 lower = weights[2 * tile + 1];
      thread float4& own = sums[2 * eight + tile];
      own = cb_multiply_tile(uint4(upper.x, lower.x, upper.y, lower.y), first, own);
      own = cb_multiply_tile(uint4(upper.z, lower.z, upper.w, lower.w), second, own);
    }
  }
}

// Undoes the scaling of both sides.
template <uint kEights>
inline void cb_add_step(thread const float4* sums, thread const float* units,
                        thread const float2* scales, thread CbNarrowTile<kEights>& tile) {
#pragma unroll
  for (uint i = 0; i < 2 * kEights; ++i) {
    float upper = units[i % 2 * 2];
    float lower = units[i % 2 * 2 + 1];
    float2 by_input = scales[i / 2];
    tile.sums[i / 2][i % 2] =
        fma(sums[i] * float4(upper, upper, lower, lower),
            float4(by_input.x, by_input.y, by_input.x, by_input.y), tile.sums[i / 2][i % 2]);
  }
}

template <uint kFormat, uint kEights>
inline void cb_sum_coded_step(constant CbMatrix& matrix, uint group, uint lane,
                              thread CbNarrowTile<kEights>& tile) {
  uint fetched = min(group, matrix.cols / 32 - 1);
  uint4 codes[8];
  if (tile.rows[0].aligned) {
    cb_fetch_codes<kFormat>(tile.rows, true, fetched, codes);
  } else {
    cb_fetch_codes<kFormat>(tile.rows, false, fetched, codes);
  }
  float scales[4];
  float units[4];
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    CbRow row = tile.rows[i];
    row.once = false;  // The next steps' scales share its line.
    scales[i] = cb_scale_at(kFormat, matrix, row, 32 * fetched);
  }
  CbNarrowInputs<kEights> inputs = cb_fetch_inputs<kFormat>(tile, matrix.cols / 32, group);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    units[i] = cb_step_unit(cb_magnitude(scales[i]));
    scales[i] = scales[i] * cb_inverse_unit(units[i]) * cb_weight_reach(kFormat);
  }
  float4 sums[2 * kEights] = {};
#pragma unroll
  for (uint run = 0; run < 4; ++run) {
    uint4 weights[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint4 words = codes[cb_has_byte_codes(kFormat) ? 2 * i + run / 2 : 2 * i];
      uint first = cb_has_byte_codes(kFormat) ? run % 2 * 2 : run;
      weights[i] =
          cb_scaled_run<kFormat>(cb_word(words, first), cb_word(words, first + 1), scales[i]);
    }
    cb_multiply_run<kEights>(weights, inputs.runs[run], lane, sums);
  }
  cb_add_step(sums, units, inputs.scales, tile);
}

template <uint kFormat, uint kEights>
inline void cb_sum_piece_step(constant CbMatrix& matrix, uint piece, uint lane,
                              thread CbNarrowTile<kEights>& tile) {
  uint fetched = min(piece, matrix.cols / 32 - 1);
  CbPiece pieces[4];
  cb_fetch_pieces<kFormat>(matrix, tile.rows, fetched, pieces);
  CbNarrowInputs<kEights> inputs = cb_fetch_inputs<kFormat>(tile, matrix.cols / 32, piece);
  uint factors[4][2];
  float units[4];
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    float2 first = cb_side_factors(kFormat, matrix, pieces[i].header, fetched, 0);
    float2 second = cb_side_factors(kFormat, matrix, pieces[i].header, fetched, 1);
    float middle = float(cb_middle_code(kFormat));
    units[i] = cb_step_unit(max(cb_bound_of(first, middle), cb_bound_of(second, middle)));
    float factor = cb_inverse_unit(units[i]) * cb_weight_reach(kFormat);
    factors[i][0] = cb_pack_halves(first.x * factor, first.y * factor);
    factors[i][1] = cb_pack_halves(second.x * factor, second.y * factor);
  }
  float4 sums[2 * kEights] = {};
#pragma unroll
  for (uint run = 0; run < 4; ++run) {
    uint4 weights[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      weights[i] = cb_side_weights(kFormat, pieces[i].slices[run / 2], fetched, run % 2,
                                   factors[i][run % 2]);
    }
    cb_multiply_run<kEights>(weights, inputs.runs[run], lane, sums);
  }
  cb_add_step(sums, units, inputs.scales, tile);
}

// Without scales to go by, each run finds its own unit.
template <uint kFormat, uint kEights>
inline void cb_sum_other_step(constant CbMatrix& matrix, device const uint* codebook, uint group,
                              uint lane, thread CbNarrowTile<kEights>& tile) {
  CbNarrowInputs<kEights> inputs = cb_fetch_inputs<kFormat>(tile, matrix.cols / 32, group);
#pragma unroll 1
  for (uint run = 0; run < 4; ++run) {
    uint fetched = 4 * min(group, matrix.cols / 32 - 1) + run;
    uint4 weights[4];
    float units[4];
    CbRun values[4];
    if (kFormat == cb_any_blocks) {
      cb_decode_runs<4>(matrix, tile.rows, fetched, codebook, values);
    } else {
#pragma unroll
      for (uint i = 0; i < 4; ++i) {
        CbRow row = tile.rows[i];
        row.once = false;  // The next runs share its line.
        values[i] = cb_uncoded_run(matrix.format, row, fetched, codebook);
      }
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      units[i] = cb_step_unit(cb_largest_of_run(values[i]));
      weights[i] = cb_pack_run(values[i], cb_inverse_unit(units[i]) * cb_weight_reach(kFormat));
    }
    float4 sums[2 * kEights] = {};
    cb_multiply_run<kEights>(weights, inputs.runs[0], lane, sums);
    cb_add_step(sums, units, inputs.scales, tile);
    // Registers have no index, so the next run moves up.
#pragma unroll
    for (uint i = 0; i < 3 * kEights; ++i) {
      inputs.runs[i / kEights][i % kEights] = inputs.runs[i / kEights + 1][i % kEights];
    }
  }
}

// Returns what the sums must still be multiplied by.
template <uint kFormat, uint kEights>
inline float cb_sum_steps(constant CbProductArguments& args, device const uint* codebook,
                          uint split, uint lane, thread CbNarrowTile<kEights>& tile) {
  uint steps = cb_ceil_div(args.matrix.cols, cb_step_cols);
#pragma unroll 1
  for (uint step = split; step < steps; step += args.splits) {
    uint group = 4 * step + cb_lane_pair(lane);
    if (kFormat == cb_other_format || kFormat == cb_any_blocks) {
      cb_sum_other_step<kFormat>(args.matrix, codebook, group, lane, tile);
    } else if (cb_is_in_pieces(kFormat)) {
      cb_sum_piece_step<kFormat>(args.matrix, group, lane, tile);
    } else {
      cb_sum_coded_step<kFormat>(args.matrix, group, lane, tile);
    }
  }
  return cb_code_unit(kFormat) / cb_weight_reach(kFormat);
}

template <bool kInBlocks, uint kEights>
inline float cb_sum_narrow_tile(constant CbProductArguments& args, device const uint* codebook,
                                uint split, uint lane, thread CbNarrowTile<kEights>& tile) {
  if (kInBlocks) {
    switch (cb_piece_format(args.matrix.format)) {
      case cb_q4_k:
        return cb_sum_steps<cb_q4_k>(args, codebook, split, lane, tile);
      case cb_q5_k:
        return cb_sum_steps<cb_q5_k>(args, codebook, split, lane, tile);
      case cb_q6_k:
        return cb_sum_steps<cb_q6_k>(args, codebook, split, lane, tile);
      case cb_iq4_xs:
        return cb_sum_steps<cb_iq4_xs>(args, codebook, split, lane, tile);
      case cb_affine4:
        return cb_sum_steps<cb_affine4>(args, codebook, split, lane, tile);
      case cb_affine8:
        return cb_sum_steps<cb_affine8>(args, codebook, split, lane, tile);
      default:
        return cb_sum_steps<cb_any_blocks>(args, codebook, split, lane, tile);
    }
  }
  switch (args.matrix.format) {
    case cb_int8_row:
      return cb_sum_steps<cb_int8_row>(args, codebook, split, lane, tile);
    case cb_int4_row:
      return cb_sum_steps<cb_int4_row>(args, codebook, split, lane, tile);
    case cb_int4_grouped:
      return cb_sum_steps<cb_int4_grouped>(args, codebook, split, lane, tile);
    case cb_mxfp4:
      return cb_sum_steps<cb_mxfp4>(args, codebook, split, lane, tile);
    case cb_fp8:
      return cb_sum_steps<cb_fp8>(args, codebook, split, lane, tile);
    case cb_q8:
      return cb_sum_steps<cb_q8>(args, codebook, split, lane, tile);
    case cb_q4:
      return cb_sum_steps<cb_q4>(args, codebook, split, lane, tile);
    default:
      return cb_sum_steps<cb_other_format>(args, codebook, split, lane, tile);
  }
}

// partials: [inputs, rows], of one simdgroup.
template <uint kEights>
inline void cb_store_narrow_sums(thread const CbNarrowTile<kEights>& tile, float unit, uint lane,
                                 threadgroup float* partials) {
  partials += 2 * cb_lane_pair(lane) * cb_narrow_stride + cb_lane_row(lane);
#pragma unroll
  for (uint i = 0; i < 2 * kEights; ++i) {
    float4 sums = tile.sums[i / 2][i % 2] * unit;
    threadgroup float* place = partials + i / 2 * 8 * cb_narrow_stride + i % 2 * 16;
    place[0] = sums.x;
    place[cb_narrow_stride] = sums.y;
    place[8] = sums.z;
    place[cb_narrow_stride + 8] = sums.w;
  }
}

// Rows and inputs beyond the end repeat a valid one, and their results are dropped.
template <bool kInBlocks, uint kEights>
inline void cb_multiply_narrow(constant CbProductArguments& args, CbProductBuffers buffers,
                               uint group, uint simd_id, uint lane, threadgroup float* partials) {
  uint places = 8 * kEights;
  // Tiles that meet the same rows run side by side, so that only one of them waits for memory.
  uint item = group % args.tiles;
  uint own_rows = args.gated != 0u ? cb_narrow_rows / 2 : cb_narrow_rows;
  uint split = simd_id % args.splits;
  uint first_row = (group / args.tiles * cb_narrow_simdgroups + simd_id) / args.splits * own_rows;
  uint own_input = cb_tile_input(args, buffers.gathered, item, lane % places);
  uint first_input = simd_shuffle(own_input, ushort(0));
  CbRow first;
  if (first_input == cb_no_input ||
      !cb_find_matrix(args, buffers.weights, buffers.table, buffers.ids, first_input, first)) {
    return;
  }
  first.once = kEights == 1 && !kInBlocks;  // Two steps share a block.

  CbNarrowTile<kEights> tile = {};
  tile.halves = buffers.halves;
  tile.scales = buffers.scales;
  bool is_used = own_input != cb_no_input;
  uint own_group =
      cb_row_of_x(args, item, is_used ? lane % places : 0, is_used ? own_input : first_input) *
      (args.matrix.cols / 32);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    uint row = first_row + i % 2 * 8 + cb_lane_row(lane);
    tile.rows[i] = cb_paired_row(args, first, row, i / 2, cb_narrow_rows / 2);
  }
#pragma unroll
  for (uint eight = 0; eight < kEights; ++eight) {
    uint pair = 8 * eight + 2 * cb_lane_pair(lane);
    tile.fed[eight] = simd_shuffle(own_group, ushort(8 * eight + cb_lane_row(lane)));
    tile.summed[eight][0] = simd_shuffle(own_group, ushort(pair));
    tile.summed[eight][1] = simd_shuffle(own_group, ushort(pair + 1));
  }
  if (first_row < args.matrix.rows) {
    float unit = cb_sum_narrow_tile<kInBlocks>(args, buffers.codebook, split, lane, tile);
    cb_store_narrow_sums(tile, unit, lane, partials + simd_id * places * cb_narrow_stride);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // The simdgroups that shared these rows now share their inputs, with a lane for each row.
  partials += (simd_id - split) * places * cb_narrow_stride + lane;
  float bias = cb_bias(args, buffers.biases, buffers.ids, first_input, first_row + lane % own_rows,
                       lane / own_rows);
  for (uint place = split; place < places; place += args.splits) {
    uint input = simd_shuffle(own_input, ushort(place));
    if (input == cb_no_input) {
      return;
    }
    float sum = bias;
    for (uint i = 0; i < args.splits; ++i) {
      sum += partials[(i * places + place) * cb_narrow_stride];
    }
    if (args.gated != 0u) {
      sum = cb_activate(args.activation, sum, simd_shuffle_xor(sum, ushort(cb_narrow_rows / 2)));
    }
    if (lane < own_rows && first_row + lane < args.matrix.rows) {
      ulong row = cb_row_of_out(args, item, place, input);
      buffers.out[row * args.out_stride + first_row + lane] = sum;
    }
  }
}

// These are two kernels because the first needs fewer registers, and so keeps more loads in flight.
kernel void cb_narrow_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[cb_narrow_partials];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_narrow<false, 1>(args, buffers, group, simd_id, lane, partials);
}

kernel void cb_double_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[2 * cb_narrow_partials];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_narrow<false, 2>(args, buffers, group, simd_id, lane, partials);
}

kernel void cb_narrow_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[cb_narrow_partials];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_narrow<true, 1>(args, buffers, group, simd_id, lane, partials);
}

kernel void cb_double_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partials[2 * cb_narrow_partials];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_narrow<true, 2>(args, buffers, group, simd_id, lane, partials);
}
