// Fast attention on the matrix units, over half pages, with queries and weights as halves too.
//
// A threadgroup takes 32 queries that read one cache of one span: heads of one row, then of the
// next. It writes the records of cb_attend. For each block of positions a simdgroup scores 16 of
// them, eight threads soften each query's scores, and a simdgroup weighs every eighth 16 value
// columns.

constant uint cb_key_stage_runs = 8;
constant uint cb_score_stride = cb_attention_block + 8;  // padded, to spread rows over the banks
constant uint cb_value_tiles = cb_most_value_dim / 128;  // of a simdgroup
constant float cb_lowest_score = -3.0e38f;  // finite, so that a query that sees nothing has no NaN
constant float cb_top_weight = 16384.0f;  // of the highest score, so that few weights are subnormal

struct CbAttentionMemory {
  // In turn the keys, the scores, the values and the results.
  uint4 large[cb_block_queries * cb_score_stride / 4];
  // In turn the queries and the weights.
  uint4 small[cb_block_queries * cb_attention_block / 8];
  float factors[cb_block_queries * 8];
  ulong places[cb_attention_block];
};

// The query that a thread shares with seven others.
struct CbQuery {
  device const float* values;
  uint visible;
  float best;
  float total;
};

inline uint4 cb_eight_halves(device const float* values) {
  CbRun run = cb_load_run(values, 0);
  return uint4(cb_pack_halves(run.low.x, run.low.y), cb_pack_halves(run.low.z, run.low.w),
               cb_pack_halves(run.high.x, run.high.y), cb_pack_halves(run.high.z, run.high.w));
}

inline uint4 cb_eight_halves(device const half* values) {
  return *reinterpret_cast<device const uint4*>(values);
}

// Zeros beyond the end of the row.
template <typename T>
inline uint4 cb_run_as_halves(device const T* row, uint run, uint dim) {
  uint4 halves = cb_eight_halves(row + 8 * min(run, dim / 8 - 1));
  return run < dim / 8 ? halves : uint4(0u);
}

// Leaves [32 queries, 128 positions] in `large`.
inline void cb_score_block(constant CbAttentionArguments& args, device const float* query, uint id,
                           threadgroup CbAttentionMemory& memory) {
  uint lane = id % cb_lanes;
  uint first_position = id / cb_lanes * 16;
  CbSums scores[2];
  cb_clear_sums(scores[0]);
  cb_clear_sums(scores[1]);
  for (uint first_run = 0; first_run < args.key_dim / 8; first_run += cb_key_stage_runs) {
    uint own_run = first_run + id % 8;
    uint4 cells[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      device const half* key = cb_at<half>(memory.places[32 * i + id / 8]);
      cells[i] = cb_run_as_halves<half>(key, own_run, args.key_dim);
    }
    memory.small[cb_panel_place(cb_block_queries, id / 8, id % 8)] =
        cb_run_as_halves<float>(query, own_run, args.key_dim);
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      memory.large[cb_panel_place(cb_attention_block, 32 * i + id / 8, id % 8)] = cells[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (uint run = 0; run < cb_key_stage_runs; run += 2) {
      CbOperand keys = cb_load_right(memory.large, cb_attention_block, first_position, run, lane);
#pragma unroll
      for (uint tile = 0; tile < 2; ++tile) {
        CbOperand queries = cb_load_left(memory.small, cb_block_queries, 16 * tile, run, lane);
        cb_multiply_add(queries, keys, scores[tile]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  threadgroup float* out = reinterpret_cast<threadgroup float*>(memory.large) + first_position;
  cb_store_sums(scores[0], out, cb_score_stride, lane);
  cb_store_sums(scores[1], out + 16 * cb_score_stride, cb_score_stride, lane);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Turns the scores into weights in `small`, and sets the factors on the sums so far.
inline void cb_soften_block(float scale, uint position, uint id, thread CbQuery& query,
                            threadgroup CbAttentionMemory& memory) {
  threadgroup const float* own_scores =
      reinterpret_cast<threadgroup const float*>(memory.large) + id / 8 * cb_score_stride;
  float scores[16];
  float best = query.best;
#pragma unroll
  for (uint i = 0; i < 16; ++i) {
    uint t = i / 8 * 64 + id % 8 * 8 + i % 8;
    // A query too large for a half may score minus infinity, which must not pass for a mask.
    float nan_unless_finite = own_scores[t] * 0.0f;
    scores[i] =
        position + t < query.visible ? fma(own_scores[t], scale, nan_unless_finite) : -INFINITY;
    best = max(best, scores[i]);
  }
  for (ushort distance = 1; distance < 8; distance *= 2) {
    best = max(best, simd_shuffle_xor(best, distance));
  }
  float total = 0.0f;
#pragma unroll
  for (uint i = 0; i < 16; ++i) {
    scores[i] = cb_exp(scores[i] - best) * cb_top_weight;
    total += scores[i];
  }
  for (ushort distance = 1; distance < 8; distance *= 2) {
    total += simd_shuffle_xor(total, distance);
  }
#pragma unroll
  for (uint part = 0; part < 2; ++part) {
    memory.small[cb_panel_place(cb_block_queries, id / 8, 8 * part + id % 8)] =
        cb_pack_eight(scores + 8 * part);
  }
  float old_factor = cb_exp(query.best - best);
  memory.factors[id] = id % 8 == id / 8 % 8 ? old_factor : 0.0f;
  query.total = fma(query.total, old_factor, total);
  query.best = best;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline uint4 cb_join_eight(thread const half* values) {
  return uint4(
      as_type<uint>(half2(values[0], values[1])), as_type<uint>(half2(values[2], values[3])),
      as_type<uint>(half2(values[4], values[5])), as_type<uint>(half2(values[6], values[7])));
}

// A panel whose rows are value columns, and whose two runs are the 16 positions at `places`.
inline void cb_stage_values(constant CbAttentionArguments& args, threadgroup const ulong* places,
                            uint id, threadgroup uint4* panel) {
#pragma unroll
  for (uint col = id; col < id + cb_most_value_dim; col += cb_row_threads) {
    if (col < args.value_dim) {
      half values[16];
#pragma unroll
      for (uint t = 0; t < 16; ++t) {
        values[t] = cb_at<half>(places[t])[args.value_offset + col];
      }
      panel[cb_panel_place(cb_most_value_dim, col, 0)] = cb_join_eight(values);
      panel[cb_panel_place(cb_most_value_dim, col, 1)] = cb_join_eight(values + 8);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline uint cb_first_value_column(uint tile, uint id) {
  return 128 * tile + id / cb_lanes * 16;
}

// sums: [value tiles, 2 tiles of queries].
inline void cb_weigh_block(constant CbAttentionArguments& args, uint count, uint id,
                           thread CbSums* sums, threadgroup CbAttentionMemory& memory) {
  uint lane = id % cb_lanes;
#pragma unroll
  for (uint i = 0; i < 2 * cb_value_tiles; ++i) {
    if (cb_first_value_column(i / 2, id) < args.value_dim) {
      cb_scale_rows(sums[i], memory.factors + i % 2 * 128, lane);
    }
  }
  for (uint first = 0; first < count; first += 16) {
    cb_stage_values(args, memory.places + first, id, memory.large);
    CbOperand upper = cb_load_left(memory.small, cb_block_queries, 0, first / 8, lane);
    CbOperand lower = cb_load_left(memory.small, cb_block_queries, 16, first / 8, lane);
#pragma unroll
    for (uint tile = 0; tile < cb_value_tiles; ++tile) {
      uint col = cb_first_value_column(tile, id);
      if (col < args.value_dim) {
        CbOperand values = cb_load_right(memory.large, cb_most_value_dim, col, 0, lane);
        cb_multiply_add(upper, values, sums[2 * tile]);
        cb_multiply_add(lower, values, sums[2 * tile + 1]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

inline void cb_attend_block(constant CbAttentionArguments& args, uint position, uint count, uint id,
                            thread CbQuery& query, thread CbSums* sums,
                            threadgroup CbAttentionMemory& memory) {
  cb_score_block(args, query.values, id, memory);
  cb_soften_block(args.scale, position, id, query, memory);
  cb_weigh_block(args, count, id, sums, memory);
}

// Writes a query's weighted values, 128 columns at a time.
inline void cb_write_values(uint value_dim, thread const CbSums* sums, uint id, bool wanted,
                            device float* record, threadgroup CbAttentionMemory& memory) {
  threadgroup float* results = reinterpret_cast<threadgroup float*>(memory.large);
#pragma unroll
  for (uint tile = 0; tile < cb_value_tiles; ++tile) {
    if (128 * tile < value_dim) {
      threadgroup float* own = results + cb_first_value_column(0, id);
      cb_store_sums(sums[2 * tile], own, cb_score_stride, id % cb_lanes);
      cb_store_sums(sums[2 * tile + 1], own + 16 * cb_score_stride, cb_score_stride, id % cb_lanes);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (uint col = id % 8; wanted && col < min(value_dim - 128 * tile, 128u); col += 8) {
        record[128 * tile + col] = results[id / 8 * cb_score_stride + col];
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
}

kernel void cb_matrix_attend(
    constant CbAttentionArguments& args [[buffer(0)]], device const float* q [[buffer(1)]],
    device const ulong* table [[buffer(2)]], device const uint* starts [[buffer(3)]],
    device float* records [[buffer(4)]], device const uint* selected [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbAttentionMemory memory[1];
  uint sharing = args.heads / args.kv_heads;
  uint split = group % args.splits;
  uint kv_head = group / args.splits % args.kv_heads;
  uint tile = group / args.splits / args.kv_heads;
  uint first_row = tile / args.span_tiles * args.spans.rows;
  // A span's last queries have the most to do, so they start first.
  uint first_query = (args.span_tiles - 1 - tile % args.span_tiles) * cb_block_queries;
  uint last_query = min(first_query + cb_block_queries, args.spans.rows * args.row_queries) - 1;
  uint last_row = first_row + last_query / args.row_queries;
  uint begin = split * args.part;
  uint end = min(begin + args.part, cb_visible_positions(args, starts, last_row));
  if (begin >= end) {
    return;
  }
  uint own_query = min(first_query + id / 8, last_query);
  uint row = first_row + own_query / args.row_queries;
  uint head = kv_head * sharing + min(own_query % args.row_queries, sharing - 1);
  CbQuery query;
  query.values = q + ulong(row) * args.q_stride + head * args.key_dim;
  query.visible = cb_visible_positions(args, starts, row);
  query.best = cb_lowest_score;
  query.total = 0.0f;

  CbSums sums[2 * cb_value_tiles];
#pragma unroll
  for (uint i = 0; i < 2 * cb_value_tiles; ++i) {
    cb_clear_sums(sums[i]);
  }
  for (uint position = begin; position < end; position += cb_attention_block) {
    uint count = min(end - position, uint(cb_attention_block));
    cb_find_entries(args, table, starts, selected, last_row, kv_head, position, count, id,
                    memory[0].places);
    cb_attend_block(args, position, count, id, query, sums, memory[0]);
  }

  bool wanted = first_query + id / 8 <= last_query && own_query % args.row_queries < sharing;
  records += ((ulong(row) * args.heads + head) * args.splits + split) * (args.value_dim + 2);
  cb_write_values(args.value_dim, sums, id, wanted, records, memory[0]);
  if (wanted && id % 8 == 0) {
    records[args.value_dim] = query.best;
    records[args.value_dim + 1] = query.total;
  }
}
