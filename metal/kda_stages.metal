// KDA's stages one by one, which the fused step is tested against.

// A thread for each channel.
kernel void cb_kda_conv_silu(constant CbConvArguments& args [[buffer(0)]],
                             device const float* x [[buffer(1)]],
                             device const float* taps [[buffer(2)]],
                             device float* window [[buffer(3)]], device float* out [[buffer(4)]],
                             uint group [[threadgroup_position_in_grid]],
                             uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col >= args.rows.cols) {
    return;
  }
  CbChannel channel = cb_channel(x, args.rows.x_stride, window, args.rows.cols, args.taps, at.col);
  for (at.row = 0; at.row < args.rows.rows; ++at.row) {
    out[cb_index(at, args.rows.out_stride)] = cb_conv_silu(channel, taps + at.col, at.row);
  }
  cb_advance_window(channel, args.rows.rows);
}

// A simdgroup for each row.
kernel void cb_kda_l2_norm(constant CbRowsArguments& args [[buffer(0)]],
                           device const float* x [[buffer(1)]], device float* out [[buffer(2)]],
                           uint row [[threadgroup_position_in_grid]],
                           uint lane [[thread_index_in_simdgroup]]) {
  x += ulong(row) * args.x_stride;
  out += ulong(row) * args.out_stride;
  float squares = 0.0f;
  for (uint i = lane; i < args.cols; i += cb_lanes) {
    squares = fma(x[i], x[i], squares);
  }
  float inverse = cb_inverse_length(cb_join_lanes(squares));
  for (uint i = lane; i < args.cols; i += cb_lanes) {
    out[i] = x[i] * inverse * args.factor;
  }
}

// A threadgroup for each head.
kernel void cb_kda_state(
    constant CbKdaArguments& args [[buffer(0)]], device const float* q [[buffer(1)]],
    device const float* k [[buffer(2)]], device const float* v [[buffer(3)]],
    device const float* decay [[buffer(4)]], device const float* beta [[buffer(5)]],
    device float* state [[buffer(6)]], device float* out [[buffer(7)]],
    uint head [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]],
    uint simd_id [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup CbKdaRow current[1];
  uint dim = args.dim;
  state += ulong(head) * dim * dim;
  CbKdaCells cells;
  cb_load_cells(state, dim, simd_id, lane, cells);
  CbCell at;
  at.col = head * dim + id;
  for (at.row = 0; at.row < args.rows; ++at.row) {
    if (id < dim) {
      current[0].qkv[0][id] = q[cb_index(at, args.q_stride)];
      current[0].qkv[1][id] = k[cb_index(at, args.k_stride)];
      current[0].qkv[2][id] = v[cb_index(at, args.v_stride)];
      current[0].decay[id] = decay[cb_index(at, args.decay_stride)];
    }
    if (id == 0) {
      current[0].beta = beta[ulong(at.row) * args.beta_stride + head];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    cb_delta_rule(current[0], dim, cells);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (id < dim) {
      out[cb_index(at, args.out_stride)] = current[0].out[id];
    }
  }
  cb_store_cells(cells, dim, state);
}
