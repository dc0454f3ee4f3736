// The AttnRes mix, as two launches so that even a single row is spread over the GPU.

constant uint cb_most_sources = 128;
constant uint cb_sources_at_once = 5;  // whose loads are in flight together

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
  cb_prefetch_row(scorer, args.rows.cols, id);
  cb_prefetch_row(source, args.rows.cols, id);
  cb_await_inputs();
  float squares = 0.0f;
  float projection = 0.0f;
  for (uint first = id; first < args.rows.cols; first += cb_strand_span) {
    float values[cb_strand_length];
    float weights[cb_strand_length];
    cb_load_strand(source, first, args.rows.cols, values);
    cb_load_strand(scorer, first, args.rows.cols, weights);
#pragma unroll
    for (uint i = 0; i < cb_strand_length; ++i) {
      squares = fma(values[i], values[i], squares);
      projection = fma(values[i], weights[i], projection);
    }
  }
  squares = cb_join_threads(squares, square_partials, id);
  projection = cb_join_threads(projection, projection_partials, id);
  if (id == 0) {
    scores[group] = projection * cb_inverse_rms(squares, args.rows.cols, args.rows.factor);
  }
}

// A thread for each element, in groups of 256. The first threads work out the weights for all.
kernel void cb_attn_res_blend(constant CbAttnResArguments& args [[buffer(0)]],
                              device const float* blocks [[buffer(1)]],
                              device const float* running [[buffer(2)]],
                              device const float* scores [[buffer(3)]],
                              device float* out [[buffer(4)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_index_in_threadgroup]]) {
  threadgroup float powers[cb_most_sources];
  threadgroup float weights[cb_most_sources];
  CbCell at = cb_cell(group, id, args.rows.cols);
  uint sources = args.blocks + 1;
  float score = scores[ulong(at.row) * sources + min(id, args.blocks)];
  if (id < sources) {
    weights[id] = score;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id < sources) {
    float best = -INFINITY;
    for (uint j = 0; j < sources; ++j) {
      best = max(best, weights[j]);
    }
    powers[id] = cb_exp(score - best);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id < sources) {
    float total = 0.0f;
    for (uint j = 0; j < sources; ++j) {
      total += powers[j];
    }
    weights[id] = powers[id] / total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (at.col >= args.rows.cols) {
    return;
  }
  float blend = 0.0f;
  for (uint first = 0; first < sources; first += cb_sources_at_once) {
    float values[cb_sources_at_once];
#pragma unroll
    for (uint i = 0; i < cb_sources_at_once; ++i) {
      values[i] = cb_attn_res_source(args, blocks, running, at.row, first + i)[at.col];
    }
#pragma unroll
    for (uint i = 0; i < cb_sources_at_once; ++i) {
      blend = first + i < sources ? fma(weights[first + i], values[i], blend) : blend;
    }
  }
  out[cb_index(at, args.rows.out_stride)] = blend;
}
