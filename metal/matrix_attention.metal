// Fast attention for many queries, or for wide heads, through panels in threadgroup memory.
//
// A threadgroup takes 32 queries that read one cache of one span: heads of one row, then of the
// next. For each block of positions a simdgroup scores 16 of them, eight threads soften each
// query's scores, and a simdgroup weighs every eighth 16 value columns. While one stage of keys or
// values is multiplied, the next is on its way to the registers.

constant uint cb_key_stage_runs = 8;
constant uint cb_stage_cells = 4 * cb_row_threads;
constant uint cb_score_stride = cb_attention_block + 4;  // padded, to spread rows over the banks
constant uint cb_stage_room = cb_stage_cells / 4 * cb_room_of_four;
constant uint cb_score_cells = cb_block_queries * cb_score_stride / 4;
constant uint cb_value_tiles = cb_most_value_dim / 128;  // of a simdgroup

struct CbAttentionMemory {
  // In turn the keys, the scores, the values and the results.
  uint4 large[cb_stage_room > cb_score_cells ? cb_stage_room : cb_score_cells];
  // In turn the queries and the weights.
  uint4 small[cb_block_queries * cb_attention_block / 32 * cb_room_of_four];
  float factors[cb_block_queries * 8];
  CbEntry entries[cb_attention_block];
  ulong first_biases[cb_block_queries];  // kept here, since registers are short
};

// The query that a thread shares with seven others.
struct CbQuery {
  device const float* values;
  float factor;  // that brings it into the half range
  float scale;   // on its scores
  uint visible;
  float best;
  float total;
};

// The value columns of a threadgroup. The narrower they are, the more positions a stage holds.
struct CbValueSlice {
  uint first_run;  // in an entry
  uint runs;
  uint stage_shift;  // a stage has 2 to this power of runs: 16, 32 or 64
};

inline void cb_scale_query(constant CbAttentionArguments& args, uint id, thread CbQuery& query) {
  uint largest = 0;
#pragma unroll 3
  for (uint run = id % 8; run < args.key_dim / 8; run += 8) {
    largest = max(largest, cb_largest_of_run(cb_load_run(query.values, run)));
  }
  float scale = as_type<float>(cb_largest_of_lanes(largest, 8)) * (1.0f / cb_row_reach);
  query.factor = cb_inverse_scale(scale);
  query.scale = scale * (args.scale * cb_log2_e);
}

// Runs beyond the end repeat the last, and meet zeros in the queries.
template <uint kType>
inline CbRun cb_fetch_keys(uint runs, device const float* query, uint first_run, uint id,
                           threadgroup const CbEntry* entries, thread uint4* cells) {
  uint run = min(first_run + id % 8, runs - 1);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    CbEntry entry;
    entry.numbers = entries[32 * i + id / 8].numbers;
    entry.scales = entries[32 * i + id / 8].scales;
    cells[i] = cb_fetch_entry_run<kType>(entry, run, false);
  }
  return cb_load_run(query, run);
}

template <uint kType>
inline void cb_fetch_values(CbValueSlice slice, uint first, uint id,
                            threadgroup const CbEntry* entries, thread uint4* cells) {
  uint run = slice.first_run + min(id & ((1u << slice.stage_shift) - 1), slice.runs - 1);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    uint position = first + ((i * cb_row_threads + id) >> slice.stage_shift);
    CbEntry entry;
    entry.numbers = entries[position].numbers;
    entry.scales = entries[position].scales;
    cells[i] = cb_fetch_entry_run<kType>(entry, run, false);
  }
}

// Leaves [32 queries, 128 positions] in `large`.
template <uint kType>
inline void cb_score_block(uint runs, thread const CbQuery& query, uint id,
                           threadgroup CbAttentionMemory& memory) {
  uint lane = id % cb_lanes;
  uint first_position = id / cb_lanes * 16;
  CbSums scores[2];
  cb_clear_sums(scores[0]);
  cb_clear_sums(scores[1]);
  uint4 cells[4];
  CbRun own = cb_fetch_keys<kType>(runs, query.values, 0, id, memory.entries, cells);
#pragma unroll 1
  for (uint first_run = 0; first_run < runs; first_run += cb_key_stage_runs) {
    memory.small[cb_panel_place(cb_block_queries, id / 8, id % 8)] =
        cb_query_halves(own, first_run + id % 8 < runs ? query.factor : 0.0f);
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      memory.large[cb_panel_place(cb_attention_block, 32 * i + id / 8, id % 8)] =
          cb_entry_halves<kType>(cells[i]);
    }
    if (first_run + cb_key_stage_runs < runs) {
      own = cb_fetch_keys<kType>(runs, query.values, first_run + cb_key_stage_runs, id,
                                 memory.entries, cells);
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
}

// Turns the scores into weights in `small`, and sets the factors on the sums so far.
inline void cb_soften_block(constant CbAttentionArguments& args, device const float* biases,
                            uint position, uint id, thread CbQuery& query,
                            threadgroup CbAttentionMemory& memory) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint own_position = query.visible - 1;  // so a later position is at a huge distance
  uint reach = args.window != 0u ? args.window : query.visible;
  float scores[16];
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    uint t = i / 2 * 64 + id % 8 * 8 + i % 2 * 4;
    float4 four = cb_as_floats(memory.large[(id / 8 * cb_score_stride + t) / 4]) * query.scale;
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      bool is_visible = own_position - (position + t + j) < reach;
      scores[4 * i + j] = is_visible ? cb_component(four, j) : -INFINITY;
    }
  }
  if (args.bias_extent != 0u) {
#pragma unroll
    for (uint i = 0; i < 16; ++i) {
      uint distance = own_position - (position + i / 8 * 64 + id % 8 * 8 + i % 8);
      scores[i] += distance < args.bias_extent
                       ? biases[memory.first_biases[id / 8] + distance] * cb_log2_e
                       : 0.0f;
    }
  }
  float best = query.best;
#pragma unroll
  for (uint i = 0; i < 16; ++i) {
    best = max(best, scores[i]);
  }
#pragma unroll
  for (ushort distance = 1; distance < 8; distance *= 2) {
    best = max(best, simd_shuffle_xor(best, distance));
  }
  float total = 0.0f;
#pragma unroll
  for (uint i = 0; i < 16; ++i) {
    scores[i] = exp2(scores[i] - best) * cb_top_weight;
    total += scores[i];
  }
#pragma unroll
  for (ushort distance = 1; distance < 8; distance *= 2) {
    total += simd_shuffle_xor(total, distance);
  }
#pragma unroll
  for (uint part = 0; part < 2; ++part) {
    memory.small[cb_panel_place(cb_block_queries, id / 8, 8 * part + id % 8)] =
        cb_pack_eight(scores, 8 * part);
  }
  float old_factor = exp2(query.best - best);
  cb_store_factor(old_factor, memory.factors, id);
  query.total = fma(query.total, old_factor, total);
  query.best = best;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline uint cb_first_value_run(uint tile, uint id) {
  return 16 * tile + id / cb_lanes * 2;
}

// cells: the first stage, as fetched. sums: [value tiles, 2 tiles of queries].
template <uint kType>
inline void cb_weigh_block(CbValueSlice slice, uint count, uint id, thread uint4* cells,
                           thread CbSums* sums, threadgroup CbAttentionMemory& memory) {
  uint lane = id % cb_lanes;
#pragma unroll
  for (uint i = 0; i < 2 * cb_value_tiles; ++i) {
    if (cb_first_value_run(i / 2, id) < slice.runs) {
      cb_scale_rows(sums[i], memory.factors + i % 2 * 128, lane);
    }
  }
  uint positions = cb_stage_cells >> slice.stage_shift;
#pragma unroll 1
  for (uint first = 0; first < count; first += positions) {
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint cell = i * cb_row_threads + id;
      uint run = cell & ((1u << slice.stage_shift) - 1);
      memory.large[cb_panel_place(positions, cell >> slice.stage_shift, run)] =
          cb_entry_halves<kType>(cells[i]);
    }
    if (first + positions < count) {
      cb_fetch_values<kType>(slice, first + positions, id, memory.entries, cells);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint t = 0; t < min(positions, count - first); t += 16) {
      CbOperand upper = cb_load_left(memory.small, cb_block_queries, 0, (first + t) / 8, lane);
      CbOperand lower = cb_load_left(memory.small, cb_block_queries, 16, (first + t) / 8, lane);
#pragma unroll
      for (uint tile = 0; tile < cb_value_tiles; ++tile) {
        uint run = cb_first_value_run(tile, id);
        if (run < slice.runs) {
          CbOperand values = cb_load_right_by_runs(memory.large, positions, t, run, lane);
          cb_multiply_add(upper, values, sums[2 * tile]);
          cb_multiply_add(lower, values, sums[2 * tile + 1]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

template <uint kType>
inline void cb_attend_block(constant CbAttentionArguments& args, device const float* biases,
                            CbValueSlice slice, uint position, uint count, uint id,
                            thread CbQuery& query, thread CbSums* sums,
                            threadgroup CbAttentionMemory& memory) {
  cb_score_block<kType>(args.key_dim / 8, query, id, memory);
  uint4 cells[4];
  cb_fetch_values<kType>(slice, 0, id, memory.entries, cells);
  cb_soften_block(args, biases, position, id, query, memory);
  cb_weigh_block<kType>(slice, count, id, cells, sums, memory);
}

// Writes a query's weighted values, 128 columns at a time.
inline void cb_write_values(uint runs, thread const CbSums* sums, float factor, uint id,
                            bool wanted, device float* out, threadgroup CbAttentionMemory& memory) {
  threadgroup float* results = reinterpret_cast<threadgroup float*>(memory.large);
#pragma unroll
  for (uint tile = 0; tile < cb_value_tiles; ++tile) {
    if (16 * tile < runs) {
      threadgroup float* own = results + 8 * cb_first_value_run(0, id);
      cb_store_sums(sums[2 * tile], own, cb_score_stride, id % cb_lanes);
      cb_store_sums(sums[2 * tile + 1], own + 16 * cb_score_stride, cb_score_stride, id % cb_lanes);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (uint quad = id % 8; wanted && quad < 2 * min(runs - 16 * tile, 16u); quad += 8) {
        float4 values = cb_as_floats(memory.large[id / 8 * (cb_score_stride / 4) + quad]);
        cb_store4(values * factor, out + 128 * tile + 4 * quad);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
}

// `results` are records for cb_merge_parts, or with one part the output itself.
template <uint kType>
inline void cb_attend_part(constant CbAttentionArguments& args, device const float* q,
                           device const ulong* table, device const uint* starts,
                           device float* results, device const uint* selected,
                           device const float* biases, device const float* sinks, uint group,
                           uint id, threadgroup CbAttentionMemory& memory) {
  // Groups that read the same part of a cache run side by side. A span's last queries have the most
  // to do, so they start first.
  uint first_query = (args.span_tiles - 1 - group % args.span_tiles) * cb_block_queries;
  group /= args.span_tiles;
  uint slices = cb_ceil_div(args.value_dim, cb_most_value_dim);
  uint first_column = group % slices * cb_most_value_dim;
  uint split = group / slices % args.splits;
  uint kv_head = group / slices / args.splits % args.kv_heads;
  uint first_row = group / slices / args.splits / args.kv_heads * args.spans.rows;
  uint last_query = min(first_query + cb_block_queries, args.spans.rows * args.row_queries) - 1;
  uint last_row = first_row + last_query / args.row_queries;
  CbRange range =
      cb_part_range(args, starts, first_row + first_query / args.row_queries, last_row, split);
  uint begin = range.begin;
  uint end = range.end;
  if (begin >= end) {
    return;
  }
  uint sharing = args.heads / args.kv_heads;
  uint own_query = min(first_query + id / 8, last_query);
  uint row = first_row + own_query / args.row_queries;
  uint head = kv_head * sharing + min(own_query % args.row_queries, sharing - 1);
  CbQuery query;
  query.values = q + ulong(row) * args.q_stride + head * args.key_dim;
  if (id % 8 == 0) {
    memory.first_biases[id / 8] = ulong(row) * args.bias_stride + head * args.bias_extent;
  }
  query.visible = cb_visible_positions(args, starts, row);
  query.best = cb_lowest_score;
  query.total = 0.0f;
  cb_scale_query(args, id, query);
  CbValueSlice slice;
  slice.first_run = (args.value_offset + first_column) / 8;
  slice.runs = min(args.value_dim - first_column, uint(cb_most_value_dim)) / 8;
  slice.stage_shift = slice.runs > 32 ? 6 : slice.runs > 16 ? 5 : 4;

  CbSums sums[2 * cb_value_tiles];
#pragma unroll
  for (uint i = 0; i < 2 * cb_value_tiles; ++i) {
    cb_clear_sums(sums[i]);
  }
  for (uint position = begin; position < end; position += cb_attention_block) {
    uint count = min(end - position, uint(cb_attention_block));
    cb_find_entries(args, table, starts, selected, last_row, kv_head, position, count, id,
                    memory.entries);
    cb_attend_block<kType>(args, biases, slice, position, count, id, query, sums, memory);
  }

  bool wanted = first_query + id / 8 <= last_query && own_query % args.row_queries < sharing;
  bool whole = args.splits == 1;
  results += whole ? ulong(row) * args.out_stride + head * args.value_dim
                   : cb_record_index(args, row, head, split);
  float total = fma(exp2(cb_sink(args, sinks, head) - query.best), cb_top_weight, query.total);
  cb_write_values(slice.runs, sums, whole ? 1.0f / total : 1.0f, id, wanted, results + first_column,
                  memory);
  if (wanted && !whole && id % 8 == 0 && first_column == 0) {
    results[args.value_dim] = query.best;
    results[args.value_dim + 1] = query.total;
  }
}

kernel void cb_matrix_attend(
    constant CbAttentionArguments& args [[buffer(0)]], device const float* q [[buffer(1)]],
    device const ulong* table [[buffer(2)]], device const uint* starts [[buffer(3)]],
    device float* results [[buffer(4)]], device const uint* selected [[buffer(5)]],
    device const float* biases [[buffer(6)]], device const float* sinks [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbAttentionMemory memory[1];
  if (args.pages.type == cb_half_pages) {
    cb_attend_part<cb_half_pages>(args, q, table, starts, results, selected, biases, sinks, group,
                                  id, memory[0]);
  } else {
    cb_attend_part<cb_byte_pages>(args, q, table, starts, results, selected, biases, sinks, group,
                                  id, memory[0]);
  }
}
