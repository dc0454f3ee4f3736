// Causal attention in the canonical order, for MLA and grouped queries alike. It takes float32
// pages, and narrower ones where a GPU lacks cb_matrix_attend.
//
// The first launch reduces each part of the context to a record: its weighted values, its highest
// score and its sum of weights. The second merges the records in order. A float4 holds one number
// for each of four heads that read the same cache.

constant uint cb_value_batch = 16;  // positions whose values are loaded together

inline uint cb_visible_positions(constant CbAttentionArguments& args, device const uint* starts,
                                 uint row) {
  uint context = cb_context(args.pages, args.spans, starts, row);
  return args.selected != 0u ? min(context, args.selected) : context;
}

inline uint cb_first_visible(constant CbAttentionArguments& args, device const uint* starts,
                             uint row) {
  uint context = cb_context(args.pages, args.spans, starts, row);
  return args.window != 0u && context > args.window ? context - args.window : 0u;
}

// Where a kernel starts on a row: the block or the strip that holds its first position.
inline uint cb_first_taken(constant CbAttentionArguments& args, device const uint* starts,
                           uint row) {
  return cb_first_visible(args, starts, row) & (0u - args.least_part);
}

// How a span's context is cut. The parts follow the tokens in use, and not the table's width.
struct CbParts {
  uint origin;
  uint positions;  // of each
};

inline CbParts cb_parts(constant CbAttentionArguments& args, device const uint* starts, uint row) {
  uint first_row = row / args.spans.rows * args.spans.rows;
  CbParts parts;
  parts.origin = cb_first_taken(args, starts, first_row);
  uint longest = cb_visible_positions(args, starts, first_row + args.spans.rows - 1) - parts.origin;
  parts.positions = cb_ceil_div(longest, args.splits * args.least_part) * args.least_part;
  return parts;
}

struct CbRange {
  uint begin;
  uint end;
};

// The positions of one part that some rows of a span must go through. There may be none.
inline CbRange cb_part_range(constant CbAttentionArguments& args, device const uint* starts,
                             uint first_row, uint last_row, uint split) {
  CbParts parts = cb_parts(args, starts, first_row);
  uint begin = parts.origin + split * parts.positions;
  CbRange range;
  range.begin = max(begin, cb_first_taken(args, starts, first_row));
  range.end = min(begin + parts.positions, cb_visible_positions(args, starts, last_row));
  return range;
}

// The parts that have a record for a row.
inline CbRange cb_used_parts(constant CbAttentionArguments& args, device const uint* starts,
                             uint row) {
  CbParts parts = cb_parts(args, starts, row);
  CbRange used;
  used.begin = (cb_first_visible(args, starts, row) - parts.origin) / parts.positions;
  used.end = cb_ceil_div(cb_visible_positions(args, starts, row) - parts.origin, parts.positions);
  return used;
}

// records: [rows, heads, splits, value_dim + 4].
inline ulong cb_record_index(constant CbAttentionArguments& args, uint row, uint head, uint split) {
  return ((ulong(row) * args.heads + head) * args.splits + split) *
         (args.value_dim + cb_record_tail);
}

// A block's entries in one head's cache. Those beyond `count` repeat the last.
// A selection takes the place of the context, so `position` counts in the row's selection.
inline void cb_find_entries(constant CbAttentionArguments& args, device const ulong* table,
                            device const uint* starts, device const uint* selected, uint row,
                            uint kv_head, uint position, uint count, uint id,
                            threadgroup CbEntry* entries) {
  if (id < cb_attention_block) {
    position += min(id, count - 1);
    if (args.selected != 0u) {
      position = min(selected[ulong(row) * args.selected + position],
                     cb_context(args.pages, args.spans, starts, row) - 1);
    }
    ulong head = cb_head_address(args.pages, table, row / args.spans.rows, kv_head, position);
    CbEntry entry = cb_entry(args.pages, head, position);
    entries[id].numbers = entry.numbers;
    entries[id].scales = entry.scales;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline float4 cb_exp4(float4 x) {
  return float4(cb_exp(x.x), cb_exp(x.y), cb_exp(x.z), cb_exp(x.w));
}

inline float4 cb_max4(float4 a, float4 b) {
  return float4(max(a.x, b.x), max(a.y, b.y), max(a.z, b.z), max(a.w, b.w));
}

inline float cb_component(float4 values, uint index) {
  return index == 0 ? values.x : index == 1 ? values.y : index == 2 ? values.z : values.w;
}

// Two neighbouring lanes share a key, and each keeps four of its eight partial sums.
inline float cb_join_score(float4 partials) {
  partials += cb_shuffle_xor4(partials, 1);
  return (partials.x + partials.z) + (partials.y + partials.w);
}

// This lane has the first or the second `side` of each run. Heads beyond `heads` repeat the last.
template <uint kType>
inline float4 cb_scores(device const float* q, threadgroup const CbEntry& key, uint side,
                        uint key_dim, uint heads) {
  float4 partials[cb_attention_heads];
#pragma unroll
  for (uint head = 0; head < cb_attention_heads; ++head) {
    partials[head] = float4(0.0f);
  }
  // Counted in runs, the loop unrolls with no exit between its loads, so they overlap.
#pragma unroll 4
  for (uint run = 0; run < key_dim / 8; ++run) {
    uint i = 8 * run + 4 * side;
    float4 keys = cb_entry_floats<kType>(key, 2 * run + side);
#pragma unroll
    for (uint head = 0; head < cb_attention_heads; ++head) {
      partials[head] = fma(cb_load4(q + min(head, heads - 1) * key_dim + i), keys, partials[head]);
    }
  }
  return float4(cb_join_score(partials[0]), cb_join_score(partials[1]), cb_join_score(partials[2]),
                cb_join_score(partials[3]));
}

// `biases` are the first head's. Heads beyond `heads` repeat the last.
inline float4 cb_distance_biases(constant CbAttentionArguments& args, device const float* biases,
                                 uint distance, uint heads) {
  biases += distance;
  return float4(biases[0], biases[min(1u, heads - 1) * args.bias_extent],
                biases[min(2u, heads - 1) * args.bias_extent],
                biases[min(3u, heads - 1) * args.bias_extent]);
}

struct CbSoftmax {
  float4 best;
  float4 total;  // of exp(score - best)
};

// One simdgroup turns a block's scores into weights.
inline CbSoftmax cb_soften(threadgroup float4* scores, uint count, uint lane) {
  CbSoftmax block;
  block.best = float4(-INFINITY);
  block.total = float4(0.0f);
  for (uint t = lane; t < count; t += cb_lanes) {
    block.best = cb_max4(block.best, scores[t]);
  }
#pragma unroll
  for (ushort distance = 16; distance > 0; distance /= 2) {
    block.best = cb_max4(block.best, cb_shuffle_xor4(block.best, distance));
  }
  for (uint t = lane; t < count; t += cb_lanes) {
    scores[t] = cb_exp4(scores[t] - block.best);
    block.total += scores[t];
  }
#pragma unroll
  for (ushort distance = 16; distance > 0; distance /= 2) {
    block.total += cb_shuffle_xor4(block.total, distance);
  }
  return block;
}

// One column of a block's entries, weighted. A last batch that is not full loads whole too, since
// loads that wait for one another are most of a decode step's time here.
template <uint kType>
inline float4 cb_weigh_column(threadgroup const float4* weights, threadgroup const CbEntry* entries,
                              uint count, uint col) {
  float4 sums = float4(0.0f);
  for (uint first = 0; first < count; first += cb_value_batch) {
    float values[cb_value_batch];
#pragma unroll
    for (uint t = 0; t < cb_value_batch; ++t) {
      values[t] = kType == cb_float_pages
                      ? cb_at<float>(entries[first + t].numbers)[col]
                      : cb_component(cb_entry_floats<kType>(entries[first + t], col / 4), col % 4);
    }
#pragma unroll
    for (uint t = 0; t < cb_value_batch; ++t) {
      if (first + t < count) {
        sums = fma(weights[first + t], float4(values[t]), sums);
      }
    }
  }
  return sums;
}

struct CbAttendMemory {
  float4 weights[cb_attention_block];
  CbEntry entries[cb_attention_block];
  CbSoftmax latest;
};

template <uint kType>
inline void cb_attend_heads(constant CbAttentionArguments& args, device const float* q,
                            device const ulong* table, device const uint* starts,
                            device float* records, device const uint* selected,
                            device const float* biases, uint group, uint id, uint simd_id,
                            threadgroup CbAttendMemory& memory) {
  threadgroup float4* weights = memory.weights;
  threadgroup CbEntry* entries = memory.entries;
  uint lane = id % cb_lanes;
  uint sharing = args.heads / args.kv_heads;
  uint fours = cb_ceil_div(sharing, cb_attention_heads);
  uint split = group % args.splits;
  uint four = group / args.splits % fours;
  uint kv_head = group / args.splits / fours % args.kv_heads;
  uint row = group / args.splits / fours / args.kv_heads;
  CbRange range = cb_part_range(args, starts, row, row, split);
  uint begin = range.begin;
  uint end = range.end;
  if (begin >= end) {
    return;
  }
  uint first_head = kv_head * sharing + four * cb_attention_heads;
  uint heads = min(sharing - four * cb_attention_heads, uint(cb_attention_heads));
  uint head_stride = args.splits * (args.value_dim + cb_record_tail);
  q += ulong(row) * args.q_stride + first_head * args.key_dim;
  records += cb_record_index(args, row, first_head, split);
  biases += ulong(row) * args.bias_stride + first_head * args.bias_extent;
  uint first_visible = cb_first_visible(args, starts, row);
  uint own_position = cb_visible_positions(args, starts, row) - 1;

  float4 best = float4(-INFINITY);
  float4 total = float4(0.0f);
  for (uint position = begin; position < end; position += cb_attention_block) {
    uint count = min(end - position, uint(cb_attention_block));
    cb_find_entries(args, table, starts, selected, row, kv_head, position, count, id, entries);
    if (simd_id * cb_lanes / 2 < count) {
      float4 scores = cb_scores<kType>(q, entries[id / 2], id % 2, args.key_dim, heads);
      scores *= args.scale;
      uint distance = own_position - (position + id / 2);  // huge, for a position after the row
      if (distance < args.bias_extent) {
        scores += cb_distance_biases(args, biases, distance, heads);
      }
      if (id % 2 == 0) {
        weights[id / 2] = position + id / 2 < first_visible ? float4(-INFINITY) : scores;
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd_id == 0) {
      CbSoftmax block = cb_soften(weights, count, lane);
      if (lane == 0) {
        memory.latest.best = block.best;
        memory.latest.total = block.total;
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float4 higher = cb_max4(best, memory.latest.best);
    float4 old_factor = cb_exp4(best - higher);
    float4 new_factor = cb_exp4(memory.latest.best - higher);
    total = fma(memory.latest.total, new_factor, total * old_factor);
    best = higher;
    for (uint col = id; col < args.value_dim; col += cb_row_threads) {
      float4 sums = cb_weigh_column<kType>(weights, entries, count, args.value_offset + col);
      for (uint head = 0; head < heads; ++head) {
        device float* sum = records + (ulong(head) * head_stride + col);
        float earlier = position == begin ? 0.0f : *sum * cb_component(old_factor, head);
        *sum = fma(cb_component(sums, head), cb_component(new_factor, head), earlier);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  if (id < heads) {
    records[ulong(id) * head_stride + args.value_dim] = cb_component(best, id);
    records[ulong(id) * head_stride + args.value_dim + 1] = cb_component(total, id);
  }
}

// 256 threads for each row, four heads and part of the context.
kernel void cb_attend(constant CbAttentionArguments& args [[buffer(0)]],
                      device const float* q [[buffer(1)]], device const ulong* table [[buffer(2)]],
                      device const uint* starts [[buffer(3)]], device float* records [[buffer(4)]],
                      device const uint* selected [[buffer(5)]],
                      device const float* biases [[buffer(6)]],
                      uint group [[threadgroup_position_in_grid]],
                      uint id [[thread_index_in_threadgroup]],
                      uint simd_id [[simdgroup_index_in_threadgroup]]) {
  threadgroup CbAttendMemory memory[1];
  if (args.pages.type == cb_float_pages) {
    cb_attend_heads<cb_float_pages>(args, q, table, starts, records, selected, biases, group, id,
                                    simd_id, memory[0]);
  } else if (args.pages.type == cb_half_pages) {
    cb_attend_heads<cb_half_pages>(args, q, table, starts, records, selected, biases, group, id,
                                   simd_id, memory[0]);
  } else {
    cb_attend_heads<cb_byte_pages>(args, q, table, starts, records, selected, biases, group, id,
                                   simd_id, memory[0]);
  }
}

// A thread for each element of the output.
kernel void cb_merge_attention(constant CbAttentionArguments& args [[buffer(0)]],
                               device const float* records [[buffer(1)]],
                               device const uint* starts [[buffer(2)]],
                               device float* out [[buffer(3)]],
                               device const float* sinks [[buffer(4)]],
                               uint group [[threadgroup_position_in_grid]],
                               uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.heads * args.value_dim);
  uint head = at.col / args.value_dim;
  if (head >= args.heads) {
    return;
  }
  CbRange used = cb_used_parts(args, starts, at.row);
  float best = -INFINITY;
  float total = 0.0f;
  float sum = 0.0f;
#pragma unroll 4
  for (uint split = used.begin; split < used.end; ++split) {
    device const float* record = records + cb_record_index(args, at.row, head, split);
    float higher = max(best, record[args.value_dim]);
    float old_factor = cb_exp(best - higher);
    float new_factor = cb_exp(record[args.value_dim] - higher);
    total = fma(record[args.value_dim + 1], new_factor, total * old_factor);
    sum = fma(record[at.col % args.value_dim], new_factor, sum * old_factor);
    best = higher;
  }
  if (args.has_sinks != 0u) {
    total += cb_exp(sinks[head] - best);
  }
  out[cb_index(at, args.out_stride)] = sum / total;
}
