// Fast products with many inputs, on the matrix units.
//
// A threadgroup takes kSide inputs and as many weight rows, in two halves: the second is the next
// rows, or the same rows of `up`. A simdgroup has 16 rows of each half, and every other 16 inputs.
// While one stage of 32 columns is multiplied, the next is fetched. The large block has a second
// pair of panels for it, and the small one saves that memory at the cost of a barrier.

constant uint cb_block_cells = 4 * cb_room_of_four * cb_block_side;  // 32 KB, as an Apple GPU has
constant uint cb_result_stride = 40;  // 32 and a padding that spreads the rows over the banks

// What a thread works on. It feeds one row of each half of each panel. Its `sums` go beside this,
// as [tiles of inputs, 2 halves of the rows].
template <uint kSide>
struct CbBlock {
  CbWeightFeed weights[2];
  device const uint4* inputs[2];
  uint4 fetched[2];
  bool wide;  // the second half of the inputs is in use
};

// Which of a step's 16 cells of inputs a lane's weights meet. It is the lane's part plus the
// stage's.
inline uint cb_cell_in_step(uint format, uint piece, uint stage) {
  CbRunPlace place = cb_run_place(format, piece, stage);
  return 4 * place.run + place.group;
}

template <uint kFormat, uint kSide>
inline void cb_fetch_stage(constant CbMatrix& matrix, uint step, uint stage, uint id,
                           thread CbBlock<kSide>& block) {
  // Beyond the last group, any weights will do: the inputs are zero.
  uint group = min(4 * step + id % 4, matrix.cols / 32 - 1);
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    block.fetched[side] = block.inputs[side][16 * step + cb_cell_in_step(kFormat, 0, stage)];
    cb_fetch_weights<kFormat>(matrix, group, stage, block.weights[side]);
  }
}

// Where a stage's panel of inputs starts. That of its weights follows it.
inline uint cb_first_cell(uint side, uint stage) {
  return side == cb_block_side ? stage % 2 * 2 * cb_room_of_four * side : 0u;
}

template <uint kFormat, uint kSide>
inline void cb_store_stage(constant CbMatrix& matrix, device const uint* codebook, uint step,
                           uint stage, uint id, thread CbBlock<kSide>& block,
                           threadgroup uint4* panels) {
  if (kSide != cb_block_side) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  uint group = min(4 * step + id % 4, matrix.cols / 32 - 1);
  panels += cb_first_cell(kSide, stage) + cb_panel_place(kSide, id / 4, id % 4);
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    uint cell = cb_panel_place(kSide, side * kSide / 2, 0);
    panels[cell] = block.fetched[side];
    panels[cb_room_of_four * kSide + cell] =
        cb_weight_cell<kFormat>(matrix, codebook, group, stage, block.weights[side]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline uint cb_first_of_tile(uint side, uint tile, uint id) {
  return 16 * (2 * tile + id / side);
}

template <uint kSide>
inline void cb_multiply_stage(threadgroup const uint4* panels, uint stage, uint id,
                              thread CbBlock<kSide>& block, thread CbSums* sums) {
  threadgroup const uint4* inputs = panels + cb_first_cell(kSide, stage);
  threadgroup const uint4* weights = inputs + cb_room_of_four * kSide;
  uint lane = id % cb_lanes;
  uint first_row = id % kSide / cb_lanes * 16;
#pragma unroll
  for (uint run = 0; run < 4; run += 2) {
    CbOperand first = cb_load_right(weights, kSide, first_row, run, lane);
    CbOperand second = cb_load_right(weights, kSide, first_row + kSide / 2, run, lane);
#pragma unroll
    for (uint tile = 0; tile < kSide / 32; ++tile) {
      if (tile < kSide / 64 || block.wide) {
        CbOperand left = cb_load_left(inputs, kSide, cb_first_of_tile(kSide, tile, id), run, lane);
        cb_multiply_add(left, first, sums[2 * tile]);
        cb_multiply_add(left, second, sums[2 * tile + 1]);
      }
    }
  }
}

// The first stage has been fetched.
template <uint kFormat, uint kSide>
inline void cb_sum_stages(constant CbMatrix& matrix, device const uint* codebook, uint id,
                          thread CbBlock<kSide>& block, thread CbSums* sums,
                          threadgroup uint4* panels) {
  cb_store_stage<kFormat>(matrix, codebook, 0, 0, id, block, panels);
  uint steps = cb_ceil_div(matrix.cols, cb_step_cols);
#pragma unroll 1
  for (uint step = 0; step < steps; ++step) {
#pragma unroll
    for (uint stage = 0; stage < 4; ++stage) {
      // The very last fetch is idle, which is cheaper than a branch.
      uint next_step = stage == 3 ? min(step + 1, steps - 1) : step;
      cb_fetch_stage<kFormat>(matrix, next_step, (stage + 1) % 4, id, block);
      cb_multiply_stage(panels, stage, id, block, sums);
      cb_store_stage<kFormat>(matrix, codebook, next_step, (stage + 1) % 4, id, block, panels);
    }
  }
}

// The same with no stage unrolled, since each would have copies of the whole decoder.
template <uint kSide>
inline void cb_sum_stages_in_turn(constant CbMatrix& matrix, device const uint* codebook, uint id,
                                  thread CbBlock<kSide>& block, thread CbSums* sums,
                                  threadgroup uint4* panels) {
  uint stages = 4 * cb_ceil_div(matrix.cols, cb_step_cols);
#pragma unroll 1
  for (uint stage = 0; stage < stages; ++stage) {
    cb_store_stage<cb_any_blocks>(matrix, codebook, stage / 4, stage % 4, id, block, panels);
    uint next = min(stage + 1, stages - 1);
    cb_fetch_stage<cb_any_blocks>(matrix, next / 4, next % 4, id, block);
    cb_multiply_stage(panels, stage % 4, id, block, sums);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Leaves each row's unit in place of its factor.
template <uint kFormat, uint kSide>
inline void cb_sum_block_as(constant CbMatrix& matrix, device const uint* codebook, uint id,
                            thread CbBlock<kSide>& block, thread CbSums* sums,
                            threadgroup uint4* panels) {
  cb_fetch_stage<kFormat>(matrix, 0, 0, id, block);
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    thread CbWeightFeed& feed = block.weights[side];
    feed.factor = cb_row_factor<kFormat>(matrix, feed.row, codebook, id);
  }
  if (kFormat == cb_any_blocks) {
    cb_sum_stages_in_turn(matrix, codebook, id, block, sums, panels);
  } else {
    cb_sum_stages<kFormat>(matrix, codebook, id, block, sums, panels);
  }
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    block.weights[side].factor = cb_row_unit(kFormat, block.weights[side].factor);
  }
}

template <bool kInBlocks, uint kSide>
inline void cb_sum_block(constant CbMatrix& matrix, device const uint* codebook, uint id,
                         thread CbBlock<kSide>& block, thread CbSums* sums,
                         threadgroup uint4* panels) {
#pragma unroll
  for (uint i = 0; i < kSide / 16; ++i) {
    cb_clear_sums(sums[i]);
  }
  if (kInBlocks) {
    switch (cb_piece_format(matrix.format)) {
      case cb_q4_k:
        return cb_sum_block_as<cb_q4_k>(matrix, codebook, id, block, sums, panels);
      case cb_q5_k:
        return cb_sum_block_as<cb_q5_k>(matrix, codebook, id, block, sums, panels);
      case cb_q6_k:
        return cb_sum_block_as<cb_q6_k>(matrix, codebook, id, block, sums, panels);
      case cb_iq4_xs:
        return cb_sum_block_as<cb_iq4_xs>(matrix, codebook, id, block, sums, panels);
      case cb_affine4:
        return cb_sum_block_as<cb_affine4>(matrix, codebook, id, block, sums, panels);
      case cb_affine8:
        return cb_sum_block_as<cb_affine8>(matrix, codebook, id, block, sums, panels);
      default:
        return cb_sum_block_as<cb_any_blocks>(matrix, codebook, id, block, sums, panels);
    }
  }
  switch (matrix.format) {
    case cb_int8_row:
      return cb_sum_block_as<cb_int8_row>(matrix, codebook, id, block, sums, panels);
    case cb_int4_row:
      return cb_sum_block_as<cb_int4_row>(matrix, codebook, id, block, sums, panels);
    case cb_int4_grouped:
      return cb_sum_block_as<cb_int4_grouped>(matrix, codebook, id, block, sums, panels);
    case cb_mxfp4:
      return cb_sum_block_as<cb_mxfp4>(matrix, codebook, id, block, sums, panels);
    case cb_fp8:
      return cb_sum_block_as<cb_fp8>(matrix, codebook, id, block, sums, panels);
    case cb_q8:
      return cb_sum_block_as<cb_q8>(matrix, codebook, id, block, sums, panels);
    case cb_q4:
      return cb_sum_block_as<cb_q4>(matrix, codebook, id, block, sums, panels);
    default:
      return cb_sum_block_as<cb_other_format>(matrix, codebook, id, block, sums, panels);
  }
}

// What the panels' memory holds once the sums are done.
template <uint kSide>
struct CbBlockResults {
  float tiles[kSide / 16]
             [16 * cb_result_stride];  // by simdgroup: 16 inputs by 16 rows of each half
  float row_units[kSide];
  float input_scales[kSide];
  uint out_rows[kSide];  // or cb_no_input
};

// Its results take more room than its panels.
constant uint cb_small_block_cells = cb_small_block_side * (cb_result_stride + 3) / 4;

// A simdgroup writes the results of 16 inputs, two at a time.
template <uint kSide>
inline void cb_write_tile(constant CbProductArguments& args,
                          threadgroup const CbBlockResults<kSide>& results, uint tile,
                          uint first_row, float2 biases, uint id, device float* out) {
  uint own_row = id % kSide / cb_lanes * 16 + id % 16;
  uint row = first_row + own_row;
#pragma unroll 2
  for (uint i = id / 16 % 2; i < 16; i += 2) {
    uint place = cb_first_of_tile(kSide, tile, id) + i;
    threadgroup const float* sums = results.tiles[id / cb_lanes] + i * cb_result_stride + id % 16;
    float scale = results.input_scales[place];
    float first = fma(sums[0] * results.row_units[own_row], scale, biases.x);
    float second = fma(sums[16] * results.row_units[own_row + kSide / 2], scale, biases.y);
    if (results.out_rows[place] == cb_no_input || row >= args.matrix.rows) {
      continue;
    }
    device float* result = out + ulong(results.out_rows[place]) * args.out_stride + row;
    result[0] = args.gated != 0u ? cb_activate(args.activation, first, second) : first;
    if (args.gated == 0u && row + kSide / 2 < args.matrix.rows) {
      result[kSide / 2] = second;
    }
  }
}

// By 2 * kSide threads. Rows and inputs beyond the end repeat a valid one, and their results are
// dropped.
template <bool kInBlocks, uint kSide>
inline void cb_multiply_block(constant CbProductArguments& args, CbProductBuffers buffers,
                              uint group, uint id, threadgroup uint4* panels) {
  device const uint* gathered = buffers.gathered;
  uint block_rows = args.gated != 0u ? kSide / 2 : kSide;
  uint row_blocks = cb_ceil_div(args.matrix.rows, block_rows);
  uint item = group / row_blocks;
  uint first_row = group % row_blocks * block_rows;
  uint first_input = cb_tile_input(args, gathered, item, 0);
  CbRow first;
  if (first_input == cb_no_input ||
      !cb_find_matrix(args, buffers.weights, buffers.table, buffers.ids, first_input, first)) {
    return;
  }

  CbBlock<kSide> block;
  block.wide = cb_tile_input(args, gathered, item, kSide / 2) != cb_no_input;
  uint padded_runs = cb_ceil_div(args.matrix.cols, cb_step_cols) * (cb_step_cols / 8);
  uint own_cell =
      kInBlocks ? cb_cell_in_step(cb_piece_format(args.matrix.format), id % 4, 0) : id % 4;
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    uint place = side * kSide / 2 + id / 4;
    uint input = cb_tile_input(args, gathered, item, place);
    uint row = input == cb_no_input ? cb_row_of_x(args, item, 0, first_input)
                                    : cb_row_of_x(args, item, place, input);
    block.inputs[side] = buffers.halves + ulong(row) * padded_runs + own_cell;
    block.weights[side].row = cb_paired_row(args, first, first_row + id / 4, side, kSide / 2);
  }
  CbSums sums[kSide / 16];
  cb_sum_block<kInBlocks>(args.matrix, buffers.codebook, id, block, sums, panels);

  threadgroup CbBlockResults<kSide>& results =
      reinterpret_cast<threadgroup CbBlockResults<kSide>*>(panels)[0];
  uint own_row = first_row + id % kSide / cb_lanes * 16 + id % 16;
  float2 biases = float2(cb_bias(args, buffers.biases, buffers.ids, first_input, own_row, 0),
                         cb_bias(args, buffers.biases, buffers.ids, first_input,
                                 args.gated != 0u ? own_row : own_row + kSide / 2, args.gated));
  if (id % 4 == 0) {
    results.row_units[id / 4] = block.weights[0].factor;
    results.row_units[id / 4 + kSide / 2] = block.weights[1].factor;
  }
  if (id < kSide) {
    uint input = cb_tile_input(args, gathered, item, id);
    bool is_used = input != cb_no_input;
    results.out_rows[id] = is_used ? cb_row_of_out(args, item, id, input) : input;
    results.input_scales[id] = is_used ? buffers.scales[cb_row_of_x(args, item, id, input)] : 0.0f;
  }
#pragma unroll
  for (uint tile = 0; tile < kSide / 32; ++tile) {
    if (tile < kSide / 64 || block.wide) {
      threadgroup float* own = results.tiles[id / cb_lanes];
      cb_store_sums(sums[2 * tile], own, cb_result_stride, id % cb_lanes);
      cb_store_sums(sums[2 * tile + 1], own + 16, cb_result_stride, id % cb_lanes);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      cb_write_tile(args, results, tile, first_row, biases, id, buffers.out);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
}

kernel void cb_matrix_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup uint4 panels[cb_block_cells];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_block<false, cb_block_side>(args, buffers, group, id, panels);
}

kernel void cb_small_matrix_product(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup uint4 panels[cb_small_block_cells];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_block<false, cb_small_block_side>(args, buffers, group, id, panels);
}

kernel void cb_matrix_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup uint4 panels[cb_block_cells];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_block<true, cb_block_side>(args, buffers, group, id, panels);
}

kernel void cb_small_matrix_product_of_blocks(
    constant CbProductArguments& args [[buffer(0)]], device const uint4* halves [[buffer(1)]],
    device const uchar* weights [[buffer(2)]], device const uint* ids [[buffer(3)]],
    device const uint* codebook [[buffer(4)]], device float* out [[buffer(5)]],
    device const CbExpert* table [[buffer(6)]], device const uint* gathered [[buffer(7)]],
    device const float* scales [[buffer(8)]], device const float* biases [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup uint4 panels[cb_small_block_cells];
  CbProductBuffers buffers = {halves, weights, ids, codebook, out, table, gathered, scales, biases};
  cb_multiply_block<true, cb_small_block_side>(args, buffers, group, id, panels);
}
