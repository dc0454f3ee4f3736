// Kimi Delta Attention. A threadgroup takes one head through a span's rows, with its state in
// registers: a simdgroup holds 16 value columns, and a lane four of them for every eighth key.

constant uint cb_kda_key_partials = 8;
constant uint cb_kda_lane_keys = cb_kda_max_dim / cb_kda_key_partials;

// One channel of the convolution's input: x and window point at it.
struct CbChannel {
  device const float* x;
  device float* window;
  uint x_stride;
  uint window_stride;
  uint history;  // rows of the window
};

// `step` counts from the window's oldest row, and goes on into x.
inline float cb_conv_input(CbChannel channel, uint step) {
  device const float* input = step < channel.history
                                  ? channel.window + step * channel.window_stride
                                  : channel.x + ulong(step - channel.history) * channel.x_stride;
  return *input;
}

inline float cb_convolve(CbChannel channel, device const float* taps, uint row) {
  float sum = 0.0f;
#pragma unroll 4
  for (uint j = 0; j <= channel.history; ++j) {
    sum = fma(taps[j * channel.window_stride], cb_conv_input(channel, row + j), sum);
  }
  return sum;
}

inline float cb_conv_silu(CbChannel channel, device const float* taps, uint row) {
  return cb_silu(cb_convolve(channel, taps, row));
}

// Four rows at a time, since no load could pass a store.
inline void cb_advance_window(CbChannel channel, uint rows) {
  for (uint first = 0; first < channel.history; first += 4) {
    float values[4];
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      values[j] = cb_conv_input(channel, rows + min(first + j, channel.history - 1));
    }
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      if (first + j < channel.history) {
        channel.window[(first + j) * channel.window_stride] = values[j];
      }
    }
  }
}

inline CbChannel cb_channel(device const float* x, uint x_stride, device float* window,
                            uint channels, uint taps, uint index) {
  CbChannel channel;
  channel.x = x + index;
  channel.window = window + index;
  channel.x_stride = x_stride;
  channel.window_stride = channels;
  channel.history = taps - 1;
  return channel;
}

// Column i of a head's q, k or v. Its input may be one that several heads share.
inline CbChannel cb_head_channel(constant CbKdaArguments& args, device const float* qkv,
                                 device float* window, uint head, uint part, uint i) {
  uint inner = args.heads * args.dim;
  uint index = part * inner + head * args.dim + i;
  CbChannel channel = cb_channel(qkv, args.q_stride, window, 3 * inner, args.taps, index);
  uint key_head =
      args.cyclic_keys != 0u ? head % args.key_heads : head * args.key_heads / args.heads;
  uint source = part < 2 ? key_head : head;
  channel.x = qkv + (part * args.key_heads + source) * args.dim + i;
  return channel;
}

// One row of one head, in threadgroup memory.
struct CbKdaRow {
  float qkv[3][cb_kda_max_dim];
  float decay[cb_kda_max_dim];
  float out[cb_kda_max_dim];
  float beta;
};

// One channel of `count` rows from `start`. The loads of all rows are in flight together.
inline void cb_convolve_batch(CbChannel channel, device const float* taps, uint start, uint count,
                              threadgroup CbKdaRow* batch, uint part, uint i) {
  if (count == 1) {
    batch[0].qkv[part][i] = cb_conv_silu(channel, taps, start);
    return;
  }
  float sums[cb_kda_batch] = {};
#pragma unroll 2
  for (uint j = 0; j <= channel.history; ++j) {
    float tap = taps[j * channel.window_stride];
#pragma unroll
    for (uint r = 0; r < cb_kda_batch; ++r) {
      sums[r] = fma(tap, cb_conv_input(channel, start + min(r, count - 1) + j), sums[r]);
    }
  }
#pragma unroll
  for (uint r = 0; r < cb_kda_batch; ++r) {
    batch[r].qkv[part][i] = cb_silu(sums[r]);
  }
}

inline void cb_decay_batch(constant CbKdaArguments& args, device const float* logits, float bias,
                           float rate, uint count, threadgroup CbKdaRow* batch, uint i) {
  float values[cb_kda_batch];
#pragma unroll
  for (uint r = 0; r < cb_kda_batch; ++r) {
    values[r] = logits[min(r, count - 1) * args.decay_stride];
  }
#pragma unroll
  for (uint r = 0; r < cb_kda_batch; ++r) {
    if (r < count) {
      batch[r].decay[i] = cb_is_unbounded(args.log_floor)
                              ? cb_kda_unbounded_decay(values[r], bias, rate)
                              : cb_kda_decay(values[r], bias, rate, args.log_floor);
    }
  }
}

// A thread's part of the state.
struct CbKdaCells {
  float4 values[cb_kda_lane_keys];
  uint first_key;
  uint column;
  bool used;  // lanes beyond the last column repeat column 0, to take part in the shuffles
};

inline void cb_load_cells(device const float* state, uint dim, uint simd_id, uint lane,
                          thread CbKdaCells& cells) {
  uint column = simd_id * cb_kda_columns + lane % 4 * 4;
  cells.used = column < dim;
  cells.column = cells.used ? column : 0;
  cells.first_key = lane / 4;
#pragma unroll
  for (uint j = 0; j < cb_kda_lane_keys; ++j) {
    uint key = j * cb_kda_key_partials + cells.first_key;
    cells.values[j] = key < dim ? cb_load4(state + key * dim + cells.column) : float4(0.0f);
  }
}

inline void cb_store_cells(thread const CbKdaCells& cells, uint dim, device float* state) {
#pragma unroll
  for (uint j = 0; j < cb_kda_lane_keys; ++j) {
    uint key = j * cb_kda_key_partials + cells.first_key;
    if (cells.used && key < dim) {
      *reinterpret_cast<device float4*>(state + key * dim + cells.column) = cells.values[j];
    }
  }
}

inline float4 cb_join_keys(float4 partial) {
#pragma unroll
  for (ushort distance = 16; distance >= 4; distance /= 2) {
    partial += cb_shuffle_xor4(partial, distance);
  }
  return partial;
}

inline void cb_delta_rule(threadgroup CbKdaRow& row, uint dim, thread CbKdaCells& cells) {
  float4 recalled = float4(0.0f);
#pragma unroll
  for (uint j = 0; j < cb_kda_lane_keys; ++j) {
    uint key = j * cb_kda_key_partials + cells.first_key;
    if (key < dim) {
      cells.values[j] *= row.decay[key];
      recalled = fma(float4(row.qkv[1][key]), cells.values[j], recalled);
    }
  }
  threadgroup const float* v = row.qkv[2] + cells.column;
  float4 correction = (float4(v[0], v[1], v[2], v[3]) - cb_join_keys(recalled)) * row.beta;
  float4 answer = float4(0.0f);
#pragma unroll
  for (uint j = 0; j < cb_kda_lane_keys; ++j) {
    uint key = j * cb_kda_key_partials + cells.first_key;
    if (key < dim) {
      cells.values[j] = fma(float4(row.qkv[1][key]), correction, cells.values[j]);
      answer = fma(float4(row.qkv[0][key]), cells.values[j], answer);
    }
  }
  answer = cb_join_keys(answer);
  if (cells.used && cells.first_key == 0) {
    row.out[cells.column] = answer.x;
    row.out[cells.column + 1] = answer.y;
    row.out[cells.column + 2] = answer.z;
    row.out[cells.column + 3] = answer.w;
  }
}

// By one simdgroup.
inline float cb_head_squares(threadgroup const float* x, uint dim, uint lane) {
  float squares = 0.0f;
  for (uint i = lane; i < dim; i += cb_lanes) {
    squares = fma(x[i], x[i], squares);
  }
  return cb_join_lanes(squares);
}

inline void cb_l2_norm_head(threadgroup float* x, uint dim, float factor, uint lane) {
  float inverse = cb_inverse_length(cb_head_squares(x, dim, lane));
  for (uint i = lane; i < dim; i += cb_lanes) {
    x[i] = x[i] * inverse * factor;
  }
}

// The gated output norm, by one simdgroup. It replaces the answer too.
inline void cb_gate_head(constant CbKdaArguments& args, threadgroup float* answer,
                         device const float* gate_logits, device const float* norm_weight,
                         uint lane, device float* out) {
  float logits[cb_kda_max_dim / cb_lanes];
  float weights[cb_kda_max_dim / cb_lanes];
#pragma unroll
  for (uint j = 0; j < cb_kda_max_dim / cb_lanes; ++j) {
    uint i = min(j * cb_lanes + lane, args.dim - 1);
    logits[j] = gate_logits[i];
    weights[j] = norm_weight[i];
  }
  float inverse = cb_inverse_rms(cb_head_squares(answer, args.dim, lane), args.dim, args.epsilon);
#pragma unroll
  for (uint j = 0; j < cb_kda_max_dim / cb_lanes; ++j) {
    uint i = j * cb_lanes + lane;
    if (i < args.dim) {
      answer[i] = answer[i] * inverse * weights[j] * cb_sigmoid(logits[j]) *
                  (args.silu_gate != 0u ? logits[j] : 1.0f);
      out[i] = answer[i];
    }
  }
}

// For the product that comes next. A head of the largest size is one step, which 16 threads take.
inline void cb_halve_heads(constant CbKdaArguments& args, threadgroup const CbKdaRow* batch,
                           uint first_row, uint count, uint head, uint id, device uint4* halves,
                           device float* scales) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  threadgroup const float* own = batch[min(id / 16, count - 1)].out + id % 16 * 8;
  CbRun values;
  values.low = float4(own[0], own[1], own[2], own[3]);
  values.high = float4(own[4], own[5], own[6], own[7]);
  uint cols = args.heads * args.dim;
  CbCell at;
  at.row = first_row + id / 16;
  at.col = id / 16 < count ? 16 * head + id % 16 : cols;
  cb_store_group_halves(args.form, cols, values, at, halves, scales);
}

// The fused step, for one row or many.
kernel void cb_kda_step(
    constant CbKdaArguments& args [[buffer(0)]], device const float* qkv [[buffer(1)]],
    device const float* decay_logits [[buffer(2)]], device const float* beta_logits [[buffer(3)]],
    device const float* gate_logits [[buffer(4)]], device const float* taps [[buffer(5)]],
    device const float* decay_bias [[buffer(6)]], device const float* log_rates [[buffer(7)]],
    device const float* norm_weight [[buffer(8)]], device const ulong* slots [[buffer(9)]],
    device float* out [[buffer(10)]], device uint4* halves [[buffer(11)]],
    device float* scales [[buffer(12)]], uint group [[threadgroup_position_in_grid]],
    uint id [[thread_index_in_threadgroup]], uint simd_id [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup CbKdaRow batch[cb_kda_batch];
  uint span = group / args.heads;
  uint head = group % args.heads;
  uint dim = args.dim;
  uint inner = args.heads * dim;
  uint first = head * dim;
  uint simdgroups = args.threads / cb_lanes;
  float rate = cb_exp(log_rates[head]);
  ulong slot = slots[span * args.slot_stride];
  device float* window = cb_at<float>(slot + args.window_offset);
  device float* state = cb_at<float>(slot + args.state_offset) + ulong(first) * dim;
  ulong first_row = span * args.rows;
  qkv += first_row * args.q_stride;
  for (uint line = 32 * id; line < dim * dim; line += 32 * args.threads) {
    cb_prefetch(state + line);
  }
  for (uint item = id; item < 3 * dim; item += args.threads) {
    uint index = item / dim * inner + first + item % dim;
    for (uint j = 0; j < args.taps; ++j) {
      cb_prefetch(taps + j * 3 * inner + index);
      cb_prefetch(window + min(j, args.taps - 2) * 3 * inner + index);
    }
  }
  cb_prefetch(decay_bias + head * args.head_decays + id % args.head_decays);
  cb_prefetch(norm_weight + id % dim);
  cb_await_inputs();
  CbKdaCells cells;
  cb_load_cells(state, dim, simd_id, lane, cells);

  for (uint start = 0; start < args.rows; start += cb_kda_batch) {
    uint count = min(args.rows - start, uint(cb_kda_batch));
    // A row has four parts to prepare: q, k, v, and the decay with beta.
    for (uint item = id; item < 4 * dim; item += args.threads) {
      uint i = item % dim;
      uint part = item / dim;
      if (part < 3) {
        CbChannel channel = cb_head_channel(args, qkv, window, head, part, i);
        cb_convolve_batch(channel, taps + part * inner + first + i, start, count, batch, part, i);
      } else {
        uint col = args.head_decays == 1 ? head : first + i;
        device const float* logits = decay_logits + (first_row + start) * args.decay_stride + col;
        cb_decay_batch(args, logits, decay_bias[col], rate, count, batch, i);
      }
    }
    if (id < count) {
      batch[id].beta = cb_sigmoid(beta_logits[(first_row + start + id) * args.beta_stride + head]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint item = simd_id; item < 2 * count; item += simdgroups) {
      float factor = item % 2 == 0 ? 1.0f / sqrt(float(dim)) : 1.0f;
      cb_l2_norm_head(batch[item / 2].qkv[item % 2], dim, factor, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint r = 0; r < count; ++r) {
      // Known to be whole, a head needs no test for each key.
      if (dim == cb_kda_max_dim) {
        cb_delta_rule(batch[r], cb_kda_max_dim, cells);
      } else {
        cb_delta_rule(batch[r], dim, cells);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint r = simd_id; r < count; r += simdgroups) {
      ulong row = first_row + start + r;
      cb_gate_head(args, batch[r].out, gate_logits + row * args.gate_stride + first, norm_weight,
                   lane, out + row * args.out_stride + first);
    }
    if (args.form != cb_no_halves) {
      cb_halve_heads(args, batch, uint(first_row) + start, count, head, id, halves, scales);
    }
  }

  if (args.advance == 0u) {
    return;
  }
  cb_store_cells(cells, dim, state);
  threadgroup_barrier(mem_flags::mem_device);  // other threads have read these windows
  for (uint item = id; item < 3 * dim; item += args.threads) {
    cb_advance_window(cb_head_channel(args, qkv, window, head, item / dim, item % dim), args.rows);
  }
}
