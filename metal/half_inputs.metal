// Inputs as halves, for the fast products. A run of eight columns becomes one uint4, paired as the
// weights' codes will be.

// A group's largest input is scaled to this. Eight products with 8-bit codes then fit in a half.
constant float cb_half_reach = 32.0f;
// The same for a step or a whole row, whose products the matrix units add up in float32.
constant float cb_row_reach = 16384.0f;

inline uint cb_pack_halves(float first, float second) {
  return as_type<uint>(half2(float2(first, second)));
}

inline uint4 cb_pack_run(CbRun run, float factor) {
  float4 low = run.low * factor;
  float4 high = run.high * factor;
  return uint4(cb_pack_halves(low.x, high.x), cb_pack_halves(low.y, high.y),
               cb_pack_halves(low.z, high.z), cb_pack_halves(low.w, high.w));
}

inline uint4 cb_pack_eight(thread const float* values, uint first) {
  return uint4(cb_pack_halves(values[first], values[first + 1]),
               cb_pack_halves(values[first + 2], values[first + 3]),
               cb_pack_halves(values[first + 4], values[first + 5]),
               cb_pack_halves(values[first + 6], values[first + 7]));
}

inline CbRun cb_load_run(device const float* row, uint run) {
  CbRun values;
  values.low = cb_load4(row + 8 * run);
  values.high = cb_load4(row + 8 * run + 4);
  return values;
}

inline void cb_store_run(CbRun values, device float* row, uint run) {
  reinterpret_cast<device float4*>(row)[2 * run] = values.low;
  reinterpret_cast<device float4*>(row)[2 * run + 1] = values.high;
}

// As a bit pattern, so that a NaN wins and reaches the result.
inline uint cb_magnitude(float value) {
  return as_type<uint>(value) & 0x7FFFFFFFu;
}

inline uint cb_largest_of_four(float4 values) {
  return max(max(cb_magnitude(values.x), cb_magnitude(values.y)),
             max(cb_magnitude(values.z), cb_magnitude(values.w)));
}

inline uint cb_largest_of_run(CbRun run) {
  return max(cb_largest_of_four(run.low), cb_largest_of_four(run.high));
}

// Over each `count` neighbouring lanes, a power of two.
inline uint cb_largest_of_lanes(uint largest, ushort count) {
  for (ushort distance = 1; distance < count; distance *= 2) {
    largest = max(largest, simd_shuffle_xor(largest, distance));
  }
  return largest;
}

// A denormal counts as zero, on a GPU that keeps those too.
inline float cb_inverse_scale(float scale) {
  return scale >= 1.17549435e-38f ? 1.0f / scale : 0.0f;
}

// For the products with few inputs. `at` counts runs, and threads beyond the last one call this
// too. halves: [rows, 4 runs, groups], so that neighbouring lanes of the product read neighbours.
// scales: [rows, groups].
inline void cb_store_group_halves(uint form, uint cols, CbRun values, CbCell at,
                                  device uint4* halves, device float* scales) {
  bool by_step = form == cb_halves_by_step;
  uint largest = cb_largest_of_lanes(cb_largest_of_run(values), ushort(by_step ? 16 : 4));
  float scale = as_type<float>(largest) * (by_step ? 1.0f / cb_row_reach : 1.0f / cb_half_reach);
  uint groups = cols / 32;
  if (at.col / 4 >= groups) {
    return;
  }
  halves[(ulong(at.row) * 4 + at.col % 4) * groups + at.col / 4] =
      cb_pack_run(values, cb_inverse_scale(scale));
  if (at.col % 4 == 0) {
    scales[ulong(at.row) * groups + at.col / 4] = scale;
  }
}

constant uint cb_no_input = 0xFFFFFFFFu;

inline bool cb_is_empty(constant CbHalveArguments& args, device const uint* gathered, uint row) {
  return args.by_place != 0u && gathered[row] == cb_no_input;
}

// A thread for each run, as in the next one.
kernel void cb_halve_inputs(constant CbHalveArguments& args [[buffer(0)]],
                            device const float* x [[buffer(1)]], device uint4* halves [[buffer(2)]],
                            device float* scales [[buffer(3)]],
                            device const uint* gathered [[buffer(4)]],
                            uint group [[threadgroup_position_in_grid]],
                            uint id [[thread_index_in_threadgroup]]) {
  uint runs = args.rows.cols / 8;
  CbCell at = cb_cell(group, id, runs);
  if (cb_is_empty(args, gathered, at.row)) {
    return;
  }
  CbRun values = cb_load_run(x + ulong(at.row) * args.rows.x_stride, min(at.col, runs - 1));
  cb_store_group_halves(args.form, args.rows.cols, values, at, halves, scales);
}

inline float4 cb_activate4(constant CbActivation& activation, float4 gate, float4 up) {
  return float4(cb_activate(activation, gate.x, up.x), cb_activate(activation, gate.y, up.y),
                cb_activate(activation, gate.z, up.z), cb_activate(activation, gate.w, up.w));
}

// cb_gate, and its result as halves. `out` is apart from the inputs.
kernel void cb_gate_and_halve(constant CbHalveArguments& args [[buffer(0)]],
                              device const float* gates [[buffer(1)]],
                              device const float* ups [[buffer(2)]],
                              device float* out [[buffer(3)]], device uint4* halves [[buffer(4)]],
                              device float* scales [[buffer(5)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_index_in_threadgroup]]) {
  uint runs = args.rows.cols / 8;
  CbCell at = cb_cell(group, id, runs);
  uint run = min(at.col, runs - 1);
  CbRun values = cb_load_run(gates + ulong(at.row) * args.rows.x_stride, run);
  CbRun up = cb_load_run(ups + ulong(at.row) * args.rows.y_stride, run);
  values.low = cb_activate4(args.activation, values.low, up.low);
  values.high = cb_activate4(args.activation, values.high, up.high);
  if (at.col < runs) {
    cb_store_run(values, out + ulong(at.row) * args.rows.out_stride, run);
  }
  cb_store_group_halves(args.form, args.rows.cols, values, at, halves, scales);
}

// For cb_matrix_product: one scale for each row, which a simdgroup takes.
// halves: [rows, steps, 4 runs, 4 groups], where a step is 128 columns. The last is padded with 0.
kernel void cb_halve_rows(constant CbHalveArguments& args [[buffer(0)]],
                          device const float* x [[buffer(1)]], device uint4* halves [[buffer(2)]],
                          device float* scales [[buffer(3)]],
                          device const uint* gathered [[buffer(4)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint simd_id [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  uint row = group * cb_product_simdgroups + simd_id;
  if (row >= args.rows.rows || cb_is_empty(args, gathered, row)) {
    return;
  }
  uint runs = args.rows.cols / 8;
  uint padded_runs = cb_ceil_div(args.rows.cols, cb_step_cols) * (cb_step_cols / 8);
  x += ulong(row) * args.rows.x_stride;
  halves += ulong(row) * padded_runs;
  uint largest = 0;
  for (uint first = lane; first < runs; first += 4 * cb_lanes) {
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      CbRun values = cb_load_run(x, min(first + i * cb_lanes, runs - 1));
      largest = max(largest, cb_largest_of_run(values));
    }
  }
  float scale = as_type<float>(cb_largest_of_lanes(largest, ushort(cb_lanes))) / cb_row_reach;
  if (lane == 0) {
    scales[row] = scale;
  }
  float inverse = cb_inverse_scale(scale);
  for (uint first = lane; first < padded_runs; first += 4 * cb_lanes) {
    CbRun values[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      values[i] = cb_load_run(x, min(first + i * cb_lanes, runs - 1));
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint run = first + i * cb_lanes;
      if (run < padded_runs) {
        halves[run / 16 * 16 + run % 4 * 4 + run / 4 % 4] =
            cb_pack_run(values[i], run < runs ? inverse : 0.0f);
      }
    }
  }
}
