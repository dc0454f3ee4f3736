// The AttnRes mix, as two launches so that even a single row is spread over the GPU.

// Source j of a row is its finished block j, and the last source is its running sum.
inline device const float* cb_attn_res_source(constant CbAttnResArguments& args,
                                              device const float* blocks,
                                              device const float* running, uint row, uint j) {
  if (j < args.blocks) {
    return blocks + ulong(row) * args.rows.x_stride + j * args.rows.cols;
  }
  return running + ulong(row) * args.rows.y_stride;
}

// A group of 256 threads for each source of each row. scores: [rows, blocks + 1].
kernel void cb_attn_res_scores(constant CbAttnResArguments& args [[buffer(0)]],
                               device const float* blocks [[buffer(1)]],
                               device const float* running [[buffer(2)]],
                               device const float* scorer [[buffer(3)]],
                               device float* scores [[buffer(4)]],
                               uint group [[threadgroup_position_in_grid]],
                               uint id [[thread_index_in_threadgroup]]) {
  threadgroup float square_partials[cb_row_threads];
  threadgroup float projection_partials[cb_row_threads];
  uint sources = args.blocks + 1;
  device const float* source =
      cb_attn_res_source(args, blocks, running, group / sources, group % sources);
  float squares = 0.0f;
  float projection = 0.0f;
#pragma unroll 14
  for (uint i = id; i < args.rows.cols; i += cb_row_threads) {
    squares = fma(source[i], source[i], squares);
    projection = fma(source[i], scorer[i], projection);
  }
  squares = cb_join_threads(squares, square_partials, id);
  projection = cb_join_threads(projection, projection_partials, id);
  if (id == 0) {
    scores[group] = projection * cb_inverse_rms(squares, args.rows.cols, args.rows.factor);
  }
}

// A thread for each element.
kernel void cb_attn_res_blend(constant CbAttnResArguments& args [[buffer(0)]],
                              device const float* blocks [[buffer(1)]],
                              device const float* running [[buffer(2)]],
                              device const float* scores [[buffer(3)]],
                              device float* out [[buffer(4)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col >= args.rows.cols) {
    return;
  }
  scores += ulong(at.row) * (args.blocks + 1);
  float best = -INFINITY;
  for (uint j = 0; j <= args.blocks; ++j) {
    best = max(best, scores[j]);
  }
  float total = 0.0f;
  for (uint j = 0; j <= args.blocks; ++j) {
    total += cb_exp(scores[j] - best);
  }
  float blend = 0.0f;
#pragma unroll 4
  for (uint j = 0; j <= args.blocks; ++j) {
    float value = cb_attn_res_source(args, blocks, running, at.row, j)[at.col];
    blend = fma(cb_exp(scores[j] - best) / total, value, blend);
  }
  out[cb_index(at, args.rows.out_stride)] = blend;
}
