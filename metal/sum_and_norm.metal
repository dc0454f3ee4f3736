// What lies between two sublayers, in one launch: the experts' sum, the residual's, the norm, and
// its halves. All but the norm are optional, and each has the bits of its own kernel.
//
// A group of 256 threads keeps a row in its registers, as up to four runs for each thread.

inline CbRun cb_add_scaled(float factor, CbRun values, CbRun sums) {
  sums.low = fma(float4(factor), values.low, sums.low);
  sums.high = fma(float4(factor), values.high, sums.high);
  return sums;
}

// `outputs` and `weights` are those of one row.
inline CbRun cb_mix_run(constant CbSumArguments& args, device const float* outputs,
                        device const float* weights, uint run) {
  CbRun sums;
  sums.low = float4(0.0f);
  sums.high = float4(0.0f);
  for (uint first = 0; first < args.top_k; first += 8) {
    CbRun values[8];
    float factors[8];
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      uint rank = min(first + i, args.top_k - 1);
      values[i] = cb_load_run(outputs + ulong(rank) * args.x_stride, run);
      factors[i] = weights[rank];
    }
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      if (first + i < args.top_k) {
        sums = cb_add_scaled(factors[i], values[i], sums);
      }
    }
  }
  return sums;
}

// Runs beyond the end repeat the last, or are left as they are if no thread needs them.
inline void cb_load_own_runs(device const float* row, uint runs, uint id, thread CbRun* values) {
#pragma unroll
  for (uint i = 0; i < cb_norm_runs; ++i) {
    if (i * cb_row_threads < runs) {
      values[i] = cb_load_run(row, min(i * cb_row_threads + id, runs - 1));
    }
  }
}

inline void cb_store_own_runs(thread const CbRun* values, uint runs, uint id, device float* row) {
#pragma unroll
  for (uint i = 0; i < cb_norm_runs; ++i) {
    if (i * cb_row_threads + id < runs) {
      cb_store_run(values[i], row, i * cb_row_threads + id);
    }
  }
}

// The canonical partial sum of squares, for which the threads must trade their columns.
inline float cb_traded_squares(thread const CbRun* values, uint runs, uint id,
                               threadgroup float4* traded) {
  float squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < cb_norm_runs; ++i) {
    if (i * cb_row_threads < runs) {
      if (i > 0) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      bool inside = i * cb_row_threads + id < runs;
      traded[2 * id] = inside ? values[i].low : float4(0.0f);
      traded[2 * id + 1] = inside ? values[i].high : float4(0.0f);
      threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
      for (uint j = 0; j < 8; ++j) {
        float value = reinterpret_cast<threadgroup const float*>(traded)[j * cb_row_threads + id];
        squares = fma(value, value, squares);
      }
    }
  }
  return squares;
}

kernel void cb_sum_and_norm(
    constant CbSumArguments& args [[buffer(0)]], device const float* x [[buffer(1)]],
    device const float* mix_weights [[buffer(2)]], device float* mixed [[buffer(3)]],
    device const float* residual [[buffer(4)]], device float* added [[buffer(5)]],
    device const float* norm_weight [[buffer(6)]], device float* out [[buffer(7)]],
    device uint4* halves [[buffer(8)]], device float* scales [[buffer(9)]],
    uint row [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup float4 traded[2 * cb_row_threads];
  threadgroup float partials[cb_row_threads];
  uint runs = args.cols / 8;
  cb_prefetch_row(norm_weight, args.cols, id);
  cb_await_inputs();
  CbRun values[cb_norm_runs] = {};
  CbRun others[cb_norm_runs] = {};
  if (args.adds != 0u) {
    cb_load_own_runs(residual + ulong(row) * args.residual_stride, runs, id, others);
  }
  if (args.top_k == 0) {
    cb_load_own_runs(x + ulong(row) * args.x_stride, runs, id, values);
  } else {
    ulong first_slot = ulong(row) * args.top_k;
#pragma unroll
    for (uint i = 0; i < cb_mix_runs; ++i) {
      if (i * cb_row_threads < runs) {
        values[i] = cb_mix_run(args, x + first_slot * args.x_stride, mix_weights + first_slot,
                               min(i * cb_row_threads + id, runs - 1));
      }
    }
    cb_store_own_runs(values, runs, id, mixed + ulong(row) * args.mixed_stride);
  }
  CbRun weights[cb_norm_runs] = {};
  cb_load_own_runs(norm_weight, runs, id, weights);
  if (args.adds != 0u) {
#pragma unroll
    for (uint i = 0; i < cb_norm_runs; ++i) {
      values[i] = cb_add_scaled(args.factor, values[i], others[i]);
    }
    cb_store_own_runs(values, runs, id, added + ulong(row) * args.added_stride);
  }

  float squares = cb_join_threads(cb_traded_squares(values, runs, id, traded), partials, id);
  float inverse = cb_inverse_rms(squares, args.cols, args.epsilon);
#pragma unroll
  for (uint i = 0; i < cb_norm_runs; ++i) {
    values[i].low = values[i].low * inverse * weights[i].low;
    values[i].high = values[i].high * inverse * weights[i].high;
    if (args.form != cb_no_halves && i * cb_row_threads < runs) {
      CbCell at;
      at.row = row;
      at.col = i * cb_row_threads + id;
      cb_store_group_halves(args.form, args.cols, values[i], at, halves, scales);
    }
  }
  cb_store_own_runs(values, runs, id, out + ulong(row) * args.out_stride);
}
