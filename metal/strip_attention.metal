// Fast attention for a few queries with heads of up to 128 numbers, at the speed of memory.
//
// A simdgroup takes eight queries that read one cache through one part of the context, a strip of
// 16 positions at a time. Keys and values go to the matrix units through registers alone, and no
// simdgroup waits for another. It writes the records that cb_merge_parts merges.

// What a lane works on. Its sums and softmaxes are those of a pair of queries.
struct CbStrip {
  uint4 queries[4];  // right operands: every fourth run of one query
  float2 scales;     // on the scores
  uint2 first_visible;
  uint2 visible;  // how many, from the first
  float2 best;
  float2 total;       // of this lane's own positions
  float4 sums[2][4];  // by 64 columns, and by two columns of this lane's run in them
};

inline float cb_highest_of_rows(float value) {
#pragma unroll
  for (uint distance = 1; distance < 8; distance *= 2) {
    value = max(value, simd_shuffle_xor(value, cb_lane_at(distance, 0)));
  }
  return value;
}

inline float cb_sum_of_rows(float value) {
#pragma unroll
  for (uint distance = 1; distance < 8; distance *= 2) {
    value += simd_shuffle_xor(value, cb_lane_at(distance, 0));
  }
  return value;
}

// Scales a query into the half range, with zeros beyond its end.
inline void cb_load_strip_queries(constant CbAttentionArguments& args, device const float* query,
                                  uint lane, thread CbStrip& strip) {
  uint runs = args.key_dim / 8;
  uint pair = cb_lane_pair(lane);
  CbRun values[4];
  uint largest = 0;
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    values[i] = cb_load_run(query, min(4 * i + pair, runs - 1));
    largest = max(largest, cb_largest_of_run(values[i]));
  }
  largest = max(largest, simd_shuffle_xor(largest, cb_lane_at(0, 1)));
  largest = max(largest, simd_shuffle_xor(largest, cb_lane_at(0, 2)));
  float scale = as_type<float>(largest) * (1.0f / cb_row_reach);
  float inverse = cb_inverse_scale(scale);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    uint4 own = cb_query_halves(values[i], 4 * i + pair < runs ? inverse : 0.0f);
    strip.queries[i] =
        uint4(cb_right_of_transpose(own.x, lane), cb_right_of_transpose(own.y, lane),
              cb_right_of_transpose(own.z, lane), cb_right_of_transpose(own.w, lane));
  }
  scale *= args.scale * cb_log2_e;
  strip.scales.x = simd_shuffle(scale, cb_lane_at(2 * pair, 0));
  strip.scales.y = simd_shuffle(scale, cb_lane_at(2 * pair + 1, 0));
}

// Turns scores, of this lane's two positions by its two queries, into a right operand of weights.
inline uint2 cb_soften_strip(float4 scores, uint own_position, thread CbStrip& strip) {
  uint first = own_position - strip.first_visible.x;  // huge, before the window
  uint second = own_position - strip.first_visible.y;
  scores.x = first < strip.visible.x ? scores.x * strip.scales.x : -INFINITY;
  scores.y = second < strip.visible.y ? scores.y * strip.scales.y : -INFINITY;
  scores.z = first + 8 < strip.visible.x ? scores.z * strip.scales.x : -INFINITY;
  scores.w = second + 8 < strip.visible.y ? scores.w * strip.scales.y : -INFINITY;
  float2 best = float2(max(strip.best.x, cb_highest_of_rows(max(scores.x, scores.z))),
                       max(strip.best.y, cb_highest_of_rows(max(scores.y, scores.w))));
  float2 old = float2(exp2(strip.best.x - best.x), exp2(strip.best.y - best.y));
  float2 upper = float2(exp2(scores.x - best.x), exp2(scores.y - best.y)) * cb_top_weight;
  float2 lower = float2(exp2(scores.z - best.x), exp2(scores.w - best.y)) * cb_top_weight;
  strip.best = best;
  strip.total = fma(strip.total, old, upper + lower);
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    strip.sums[i / 4][i % 4] *= float4(old.x, old.y, old.x, old.y);
  }
  return uint2(cb_right_of(cb_pack_halves(upper.x, upper.y)),
               cb_right_of(cb_pack_halves(lower.x, lower.y)));
}

// Positions beyond `last`, and runs beyond the end, repeat a valid one.
template <uint kType>
inline void cb_attend_strip(constant CbAttentionArguments& args, ulong head, uint position,
                            uint last, uint lane, thread CbStrip& strip) {
  uint row = cb_lane_row(lane);
  uint pair = cb_lane_pair(lane);
  uint4 keys[2][4];
  uint4 values[4][2];
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    CbEntry entry = cb_entry(args.pages, head, min(position + i / 4 * 8 + row, last));
    keys[i / 4][i % 4] =
        cb_fetch_entry_run<kType>(entry, min(i % 4 * 4 + pair, args.key_dim / 8 - 1), true);
  }
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    uint t = i / 2;
    CbEntry entry = cb_entry(args.pages, head, min(position + t / 2 * 8 + 2 * pair + t % 2, last));
    uint run = args.value_offset / 8 + min(i % 2 * 8 + row, args.value_dim / 8 - 1);
    values[t][i % 2] = cb_fetch_entry_run<kType>(entry, run, true);
  }

  uint loaded = 0;
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    loaded ^= cb_mark_of_loads(keys[i / 4][i % 4]) ^ cb_mark_of_loads(values[i / 2][i % 2]);
  }
  float4 scores = float4(as_type<float>(cb_after_loads(loaded, 0u)), 0.0f, 0.0f, 0.0f);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    uint4 upper = cb_entry_halves<kType>(keys[0][i]);
    uint4 lower = cb_entry_halves<kType>(keys[1][i]);
    uint4 q = strip.queries[i];
    scores = cb_multiply_tile(uint4(upper.x, lower.x, upper.y, lower.y), uint2(q.x, q.y), scores);
    scores = cb_multiply_tile(uint4(upper.z, lower.z, upper.w, lower.w), uint2(q.z, q.w), scores);
  }
  uint2 weights = cb_soften_strip(scores, position + row, strip);
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    uint4 halves[4];
#pragma unroll
    for (uint t = 0; t < 4; ++t) {
      halves[t] = cb_entry_halves<kType>(values[t][side]);
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint4 two = uint4(cb_word(halves[0], i), cb_word(halves[1], i), cb_word(halves[2], i),
                        cb_word(halves[3], i));
      uint4 by_column = uint4(cb_low_halves(two.x, two.y), cb_high_halves(two.x, two.y),
                              cb_low_halves(two.z, two.w), cb_high_halves(two.z, two.w));
      strip.sums[side][i] = cb_multiply_tile(by_column, weights, strip.sums[side][i]);
    }
  }
}

// `head` is the address for the first strip. That for the next is fetched while one is worked on.
template <uint kType>
inline void cb_attend_strips(constant CbAttentionArguments& args, device const ulong* table,
                             uint span, uint kv_head, ulong head, uint begin, uint end, uint lane,
                             thread CbStrip& strip) {
#pragma unroll 1
  for (uint position = begin; position < end; position += cb_strip_positions) {
    uint next = min(position + cb_strip_positions, end - 1);
    ulong next_head = cb_head_address(args.pages, table, span, kv_head, next);
    cb_attend_strip<kType>(args, head, position, end - 1, lane, strip);
    head = next_head;
  }
}

// Of the first or the second query of this lane's pair.
inline void cb_write_strip_record(uint value_dim, thread const CbStrip& strip, bool second,
                                  uint row, device float* record) {
#pragma unroll
  for (uint side = 0; side < 2; ++side) {
    thread const float4* sums = strip.sums[side];
    CbRun run;
    run.low = second ? float4(sums[0].y, sums[0].w, sums[1].y, sums[1].w)
                     : float4(sums[0].x, sums[0].z, sums[1].x, sums[1].z);
    run.high = second ? float4(sums[2].y, sums[2].w, sums[3].y, sums[3].w)
                      : float4(sums[2].x, sums[2].z, sums[3].x, sums[3].z);
    if (8 * side + row < value_dim / 8) {
      cb_store_run(run, record, 8 * side + row);
    }
  }
  if (row == 0) {
    record[value_dim] = second ? strip.best.y : strip.best.x;
    record[value_dim + 1] = second ? strip.total.y : strip.total.x;
  }
}

kernel void cb_strip_attend(
    constant CbAttentionArguments& args [[buffer(0)]], device const float* q [[buffer(1)]],
    device const ulong* table [[buffer(2)]], device const uint* starts [[buffer(3)]],
    device float* records [[buffer(4)]], uint group [[threadgroup_position_in_grid]],
    uint simd_id [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  // A span's tiles are neighbours, so that a cache's bytes come from memory once for all of them.
  uint item = group * cb_product_simdgroups + simd_id;
  uint first_query = item % args.span_tiles * cb_strip_queries;
  uint kv_head = item / args.span_tiles % args.kv_heads;
  uint split = item / args.span_tiles / args.kv_heads % args.splits;
  uint span = item / args.span_tiles / args.kv_heads / args.splits;
  bool is_spare = span >= args.span_count;
  span = min(span, args.span_count - 1);
  uint sharing = args.heads / args.kv_heads;
  uint first_row = span * args.spans.rows;
  uint last_query = min(first_query + cb_strip_queries, args.spans.rows * sharing) - 1;
  uint fed = min(first_query + cb_lane_row(lane), last_query);
  q += ulong(first_row + fed / sharing) * args.q_stride +
       (kv_head * sharing + fed % sharing) * args.key_dim;
  CbRange range = cb_part_range(args, starts, first_row + first_query / sharing,
                                first_row + last_query / sharing, split);
  uint begin = range.begin;
  uint end = range.end;
  ulong head = cb_head_address(args.pages, table, span, kv_head, min(begin, end - 1));
  CbStrip strip = {};
  uint own = first_query + 2 * cb_lane_pair(lane);
  uint2 rows = uint2(first_row + own / sharing % args.spans.rows,
                     first_row + (own + 1) / sharing % args.spans.rows);
  strip.first_visible.x = cb_first_visible(args, starts, rows.x);
  strip.first_visible.y = cb_first_visible(args, starts, rows.y);
  strip.visible.x = cb_visible_positions(args, starts, rows.x) - strip.first_visible.x;
  strip.visible.y = cb_visible_positions(args, starts, rows.y) - strip.first_visible.y;
  strip.best = float2(cb_lowest_score);
  cb_await_inputs();
  if (is_spare || begin >= end) {
    return;
  }

  cb_load_strip_queries(args, q, lane, strip);
  if (args.pages.type == cb_half_pages) {
    cb_attend_strips<cb_half_pages>(args, table, span, kv_head, head, begin, end, lane, strip);
  } else {
    cb_attend_strips<cb_byte_pages>(args, table, span, kv_head, head, begin, end, lane, strip);
  }

  strip.total = float2(cb_sum_of_rows(strip.total.x), cb_sum_of_rows(strip.total.y));
#pragma unroll
  for (uint i = 0; i < 2; ++i) {
    if (own + i <= last_query) {
      ulong index = cb_record_index(args, first_row + (own + i) / sharing,
                                    kv_head * sharing + (own + i) % sharing, split);
      cb_write_strip_record(args.value_dim, strip, i == 1, cb_lane_row(lane), records + index);
    }
  }
}
