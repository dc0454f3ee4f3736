// Operations in which each row stands alone. Unless said otherwise, a thread makes one element.

// One of the 256 partial sums of a row's squares.
inline float cb_own_squares(device const float* x, uint cols, uint id) {
  float squares = 0.0f;
  for (uint first = id; first < cols; first += 2 * cb_strand_span) {
    float strands[2][cb_strand_length];
    cb_load_strand(x, first, cols, strands[0]);
    cb_load_strand(x, first + cb_strand_span, cols, strands[1]);
#pragma unroll
    for (uint i = 0; i < 2 * cb_strand_length; ++i) {
      float value = strands[i / cb_strand_length][i % cb_strand_length];
      squares = fma(value, value, squares);
    }
  }
  return squares;
}

// A group of 256 threads for each row.
kernel void cb_rms_norm(constant CbRowsArguments& args [[buffer(0)]],
                        device const float* x [[buffer(1)]],
                        device const float* weight [[buffer(2)]], device float* out [[buffer(3)]],
                        uint row [[threadgroup_position_in_grid]],
                        uint id [[thread_index_in_threadgroup]]) {
  threadgroup float partials[cb_row_threads];
  x += ulong(row) * args.x_stride;
  out += ulong(row) * args.out_stride;
  float squares = cb_join_threads(cb_own_squares(x, args.cols, id), partials, id);
  float inverse = cb_inverse_rms(squares, args.cols, args.factor);
  for (uint first = id; first < args.cols; first += cb_strand_span) {
    float values[cb_strand_length];
    float weights[cb_strand_length];
    cb_load_strand(x, first, args.cols, values);
    cb_load_strand(weight, first, args.cols, weights);
#pragma unroll
    for (uint i = 0; i < cb_strand_length; ++i) {
      uint col = first + i * cb_row_threads;
      if (col < args.cols) {
        out[col] = values[i] * inverse * weights[i];
      }
    }
  }
}

// A group of 256 threads for each row, which is short.
kernel void cb_layer_norm(constant CbRowsArguments& args [[buffer(0)]],
                          device const float* x [[buffer(1)]],
                          device const float* weight [[buffer(2)]],
                          device const float* bias [[buffer(3)]], device float* out [[buffer(4)]],
                          uint row [[threadgroup_position_in_grid]],
                          uint id [[thread_index_in_threadgroup]]) {
  threadgroup float partials[2][cb_row_threads];
  x += ulong(row) * args.x_stride;
  out += ulong(row) * args.out_stride;
  float sum = 0.0f;
  for (uint i = id; i < args.cols; i += cb_row_threads) {
    sum += x[i];
  }
  float mean = cb_join_threads(sum, partials[0], id) / float(args.cols);
  float squares = 0.0f;
  for (uint i = id; i < args.cols; i += cb_row_threads) {
    squares = fma(x[i] - mean, x[i] - mean, squares);
  }
  float inverse = cb_inverse_rms(cb_join_threads(squares, partials[1], id), args.cols, args.factor);
  for (uint i = id; i < args.cols; i += cb_row_threads) {
    out[i] = fma((x[i] - mean) * inverse, weight[i], bias[i]);
  }
}

kernel void cb_embed(constant CbEmbedArguments& args [[buffer(0)]],
                     device const uchar* table [[buffer(1)]], device const uint* ids [[buffer(2)]],
                     device float* out [[buffer(3)]], device const uint* codebook [[buffer(4)]],
                     uint group [[threadgroup_position_in_grid]],
                     uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col >= args.rows.cols) {
    return;
  }
  CbRow first;
  first.codes = table + args.table.codes;
  first.scales = table + args.table.scales;
  first.aligned = false;
  first.once = false;
  uint token = min(ids[ulong(at.row) * args.rows.x_stride], args.table.rows - 1);
  CbRow row = cb_row_after(first, args.table, token);
  out[cb_index(at, args.rows.out_stride)] =
      args.in_blocks != 0u ? cb_block_weight_at(args.table, row, at.col, codebook)
                           : cb_weight_at(args.table, row, at.col);
}

kernel void cb_copy(constant CbRowsArguments& args [[buffer(0)]],
                    device const uint* x [[buffer(1)]], device uint* out [[buffer(2)]],
                    uint group [[threadgroup_position_in_grid]],
                    uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.cols);
  if (at.col < args.cols) {
    out[cb_index(at, args.out_stride)] = x[cb_index(at, args.x_stride)];
  }
}

kernel void cb_scale(constant CbRowsArguments& args [[buffer(0)]],
                     device const float* x [[buffer(1)]], device float* out [[buffer(2)]],
                     uint group [[threadgroup_position_in_grid]],
                     uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.cols);
  if (at.col < args.cols) {
    out[cb_index(at, args.out_stride)] = args.factor * x[cb_index(at, args.x_stride)];
  }
}

kernel void cb_add(constant CbRowsArguments& args [[buffer(0)]],
                   device const float* x [[buffer(1)]], device const float* y [[buffer(2)]],
                   device float* out [[buffer(3)]], uint group [[threadgroup_position_in_grid]],
                   uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.cols);
  if (at.col < args.cols) {
    out[cb_index(at, args.out_stride)] =
        fma(args.factor, y[cb_index(at, args.y_stride)], x[cb_index(at, args.x_stride)]);
  }
}

kernel void cb_clamp_rows(constant CbRowsArguments& args [[buffer(0)]],
                          device const float* x [[buffer(1)]], device float* out [[buffer(2)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.cols);
  if (at.col < args.cols) {
    out[cb_index(at, args.out_stride)] = cb_clamp(x[cb_index(at, args.x_stride)], args.factor);
  }
}

kernel void cb_soft_clamp_rows(constant CbRowsArguments& args [[buffer(0)]],
                               device const float* x [[buffer(1)]], device float* out [[buffer(2)]],
                               uint group [[threadgroup_position_in_grid]],
                               uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.cols);
  if (at.col < args.cols) {
    out[cb_index(at, args.out_stride)] = cb_soft_clamp(x[cb_index(at, args.x_stride)], args.factor);
  }
}

kernel void cb_position_scale(constant CbPositionScaleArguments& args [[buffer(0)]],
                              device const float* x [[buffer(1)]],
                              device const uint* starts [[buffer(2)]],
                              device float* out [[buffer(3)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col < args.rows.cols) {
    uint position = cb_position(args.spans, starts, at.row);
    float factor = cb_position_factor(position, args.rows.factor, args.least);
    out[cb_index(at, args.rows.out_stride)] = factor * x[cb_index(at, args.rows.x_stride)];
  }
}

// The numbers of Activation::Kind; the last is the plain product.
constant uint cb_silu_kind = 0;
constant uint cb_situ_kind = 1;
constant uint cb_sigmoid_kind = 2;
constant uint cb_gelu_kind = 3;
constant uint cb_limited_kind = 4;

inline float cb_activate(constant CbActivation& activation, float gate, float up) {
  switch (activation.kind) {
    case cb_silu_kind:
      return cb_silu(gate) * up;
    case cb_situ_kind:
      return cb_situ(gate, up, activation.gate_cap, activation.up_cap);
    case cb_sigmoid_kind:
      return cb_sigmoid(gate) * up;
    case cb_gelu_kind:
      return cb_gelu(gate) * up;
    case cb_limited_kind:
      return cb_limited_silu(gate, up, activation.gate_cap, activation.up_cap);
    default:
      return gate * up;
  }
}

kernel void cb_gate(constant CbGateArguments& args [[buffer(0)]],
                    device const float* gates [[buffer(1)]], device const float* ups [[buffer(2)]],
                    device float* out [[buffer(3)]], uint group [[threadgroup_position_in_grid]],
                    uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col >= args.rows.cols) {
    return;
  }
  float gate = gates[ulong(at.row) * args.rows.x_stride + at.col * args.gate_step];
  float up = ups[cb_index(at, args.rows.y_stride)];
  out[cb_index(at, args.rows.out_stride)] = cb_activate(args.activation, gate, up);
}

// A thread turns one pair.
kernel void cb_rope(constant CbRopeArguments& args [[buffer(0)]],
                    device const float* x [[buffer(1)]],
                    device const ulong* frequencies [[buffer(2)]],
                    device const uint* starts [[buffer(3)]], device float* out [[buffer(4)]],
                    uint group [[threadgroup_position_in_grid]],
                    uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols / 2);
  if (at.col >= args.rows.cols / 2) {
    return;
  }
  uint pairs = args.head_dim / 2;
  uint pair = at.col % pairs;
  at.col = at.col / pairs * args.head_dim;
  x += cb_index(at, args.rows.x_stride);
  out += cb_index(at, args.rows.out_stride);
  float a = args.interleaved != 0u ? x[2 * pair] : x[pair];
  float b = args.interleaved != 0u ? x[2 * pair + 1] : x[pair + pairs];
  uint position = cb_position(args.spans, starts, at.row / args.rows_per_position);
  CbTurn turn = cb_turn(position, frequencies[pair]);
  out[pair] = fma(a, turn.cosine, -(b * turn.sine));
  out[pair + pairs] = fma(b, turn.cosine, a * turn.sine);
}
