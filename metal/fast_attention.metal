// What the fast attention kernels share. They read half or byte pages, round queries and weights to
// halves for the matrix units, and keep their scores in powers of two, not of e.

constant float cb_log2_e = 1.44269502f;
constant float cb_lowest_score = -3.0e38f;  // finite, so that a query that sees nothing has no NaN
constant float cb_top_weight = 16384.0f;  // of the highest score, so that few weights are subnormal

// In the order of a cache's numbers.
inline uint4 cb_query_halves(CbRun run, float factor) {
  float4 low = run.low * factor;
  float4 high = run.high * factor;
  return uint4(cb_pack_halves(low.x, low.y), cb_pack_halves(low.z, low.w),
               cb_pack_halves(high.x, high.y), cb_pack_halves(high.z, high.w));
}

// As a score. Without sinks it is one that weighs nothing.
inline float cb_sink(constant CbAttentionArguments& args, device const float* sinks, uint head) {
  return args.has_sinks != 0u ? sinks[head] * cb_log2_e : -INFINITY;
}

// Eight columns of some records, merged.
struct CbMerged {
  CbRun sums;
  float best;
  float total;
};

inline CbMerged cb_merged(CbMerged earlier, CbRun sums, float best, float total) {
  CbMerged both;
  both.best = max(earlier.best, best);
  float old_factor = exp2(earlier.best - both.best);
  float new_factor = exp2(best - both.best);
  both.total = fma(total, new_factor, earlier.total * old_factor);
  both.sums.low = earlier.sums.low * old_factor;
  both.sums.high = earlier.sums.high * old_factor;
  both.sums = cb_add_scaled(new_factor, sums, both.sums);
  return both;
}

// 256 threads for each 128 columns of the output: 16 runs, each with every 16th record. It also
// writes the halves for the product that comes next.
kernel void cb_merge_parts(constant CbAttentionArguments& args [[buffer(0)]],
                           device const float* records [[buffer(1)]],
                           device const uint* starts [[buffer(2)]], device float* out [[buffer(3)]],
                           device uint4* halves [[buffer(4)]], device float* scales [[buffer(5)]],
                           device const float* sinks [[buffer(6)]],
                           uint group [[threadgroup_position_in_grid]],
                           uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbMerged shares[cb_row_threads];
  uint cols = args.heads * args.value_dim;
  uint steps = cb_ceil_div(cols, cb_step_cols);
  CbCell at;
  at.row = group / steps;
  at.col = group % steps * 16 + id % 16;
  uint col = 8 * min(at.col, cols / 8 - 1);
  CbRange used = cb_used_parts(args, starts, at.row);
  float sink = cb_sink(args, sinks, col / args.value_dim);
  CbMerged own = {};
  own.best = cb_lowest_score;
  cb_await_inputs();
  for (uint first = used.begin + id / 16; first < used.end; first += 4 * 16) {
    CbRun sums[4];
    float4 tails[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint split = min(first + 16 * i, used.end - 1);
      device const float* record =
          records + cb_record_index(args, at.row, col / args.value_dim, split);
      sums[i] = cb_load_run(record + col % args.value_dim, 0);
      tails[i] = cb_load4(record + args.value_dim);
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      if (first + 16 * i < used.end) {
        own = cb_merged(own, sums[i], tails[i].x, tails[i].y);
      }
    }
  }
  shares[id].sums.low = own.sums.low;
  shares[id].sums.high = own.sums.high;
  shares[id].best = own.best;
  shares[id].total = own.total;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id >= cb_lanes) {
    return;
  }

  // Each half of the simdgroup takes every other share, and then the other half's result.
#pragma unroll
  for (uint i = 1; i < cb_row_threads / cb_lanes; ++i) {
    threadgroup const CbMerged& share = shares[i * cb_lanes + id];
    CbRun sums;
    sums.low = share.sums.low;
    sums.high = share.sums.high;
    own = cb_merged(own, sums, share.best, share.total);
  }
  CbRun others;
  others.low = cb_shuffle_xor4(own.sums.low, 16);
  others.high = cb_shuffle_xor4(own.sums.high, 16);
  float other_best = simd_shuffle_xor(own.best, ushort(16));
  own = cb_merged(own, others, other_best, simd_shuffle_xor(own.total, ushort(16)));
  own.total += exp2(sink - own.best) * cb_top_weight;
  own.sums.low *= 1.0f / own.total;
  own.sums.high *= 1.0f / own.total;
  at.col = id < 16 ? at.col : cols;
  if (at.col < cols / 8) {
    cb_store_run(own.sums, out + ulong(at.row) * args.out_stride, at.col);
  }
  if (args.form != cb_no_halves) {
    cb_store_group_halves(args.form, cols, own.sums, at, halves, scales);
  }
}
