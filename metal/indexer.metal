// The indexer of sparse attention: scores for all earlier positions, and the choice among them.

constant uint cb_index_quads = cb_index_heads / 4;

inline uint cb_index_visible(constant CbIndexArguments& args, device const uint* starts, uint row) {
  return cb_context(args.pages, args.spans, starts, args.skipped_rows + row);
}

// Queries as [dim, heads] and then their weights, with zeros for heads beyond the last.
inline void cb_stage_index_heads(constant CbIndexArguments& args, device const float* q,
                                 device const float* weights, uint first_head, uint id,
                                 threadgroup float* staged) {
  uint head = first_head + id % cb_index_heads;
  for (uint i = id / cb_index_heads; i <= args.dim; i += cb_row_threads / cb_index_heads) {
    float value = 0.0f;
    if (head < args.heads) {
      value = i < args.dim ? q[head * args.dim + i] : weights[head];
    }
    staged[i * cb_index_heads + id % cb_index_heads] = value;
  }
}

inline float4 cb_positive4(float4 x) {
  return float4(x.x > 0.0f ? x.x : 0.0f, x.y > 0.0f ? x.y : 0.0f, x.z > 0.0f ? x.z : 0.0f,
                x.w > 0.0f ? x.w : 0.0f);
}

// Head j goes to partial sum j % 8, of which `partials` has four and four.
template <uint kType>
inline void cb_add_index_heads(threadgroup const float4* staged, ulong key, uint dim,
                               thread float4* partials) {
  float4 dots[cb_index_quads] = {};
#pragma unroll 2
  for (uint quad = 0; quad < dim / 4; ++quad) {
    float4 keys = kType == cb_half_pages ? cb_load4(cb_at<half>(key) + 4 * quad)
                                         : cb_load4(cb_at<float>(key) + 4 * quad);
#pragma unroll
    for (uint i = 0; i < cb_index_heads; ++i) {
      float4 number = float4(cb_component(keys, i / cb_index_quads));
      dots[i % cb_index_quads] =
          fma(staged[cb_index_heads * quad + i], number, dots[i % cb_index_quads]);
    }
  }
#pragma unroll
  for (uint j = 0; j < cb_index_quads; ++j) {
    partials[j % 2] = fma(staged[cb_index_quads * dim + j], cb_positive4(dots[j]), partials[j % 2]);
  }
}

// A thread for each position of each row, in groups of 256. scores: [rows, capacity] of sort keys.
kernel void cb_index_scores(
    constant CbIndexArguments& args [[buffer(0)]], device const float* q [[buffer(1)]],
    device const float* weights [[buffer(2)]], device const ulong* table [[buffer(3)]],
    device const uint* starts [[buffer(4)]], device uint* scores [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged[cb_index_max_dim + 1][cb_index_quads];
  CbCell at = cb_cell(group, id, args.pages.capacity);
  uint visible = cb_index_visible(args, starts, at.row);
  if (visible <= args.top_k || at.col - id >= visible) {
    return;
  }
  q += ulong(at.row) * args.q_stride;
  weights += ulong(at.row) * args.weights_stride;
  uint span = (args.skipped_rows + at.row) / args.spans.rows;
  ulong key = cb_entry_address(args.pages, table, span, 0, min(at.col, visible - 1));
  float4 partials[2] = {float4(0.0f), float4(0.0f)};
  for (uint head = 0; head < args.heads; head += cb_index_heads) {
    cb_stage_index_heads(args, q, weights, head, id, reinterpret_cast<threadgroup float*>(staged));
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (args.pages.type == cb_half_pages) {
      cb_add_index_heads<cb_half_pages>(staged[0], key, args.dim, partials);
    } else {
      cb_add_index_heads<cb_float_pages>(staged[0], key, args.dim, partials);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  float4 halved = partials[0] + partials[1];
  if (at.col < visible) {
    scores[cb_index(at, args.pages.capacity)] =
        cb_sort_key((halved.x + halved.z) + (halved.y + halved.w));
  }
}

// How many of a row's keys reach `floor` plus one, two and three steps. All threads get the counts.
inline float4 cb_count_reaching(device const uint* keys, uint visible, uint floor, uint step,
                                uint id, threadgroup float* partials) {
  float4 counts = float4(0.0f);
  for (uint first = id; first < visible; first += cb_strand_span) {
    uint loaded[cb_strand_length];
#pragma unroll
    for (uint i = 0; i < cb_strand_length; ++i) {
      uint position = first + i * cb_row_threads;
      loaded[i] = position < visible ? keys[position] : 0u;
    }
#pragma unroll
    for (uint i = 0; i < cb_strand_length; ++i) {
      counts.x += loaded[i] >= floor + step ? 1.0f : 0.0f;
      counts.y += loaded[i] >= floor + 2 * step ? 1.0f : 0.0f;
      counts.z += loaded[i] >= floor + 3 * step ? 1.0f : 0.0f;
    }
  }
  counts.x = cb_join_threads(counts.x, partials, id);
  counts.y = cb_join_threads(counts.y, partials + cb_row_threads, id);
  counts.z = cb_join_threads(counts.z, partials + 2 * cb_row_threads, id);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return counts;
}

// The lowest of the `wanted` highest keys, found two bits at a time.
inline uint cb_find_cut(device const uint* keys, uint visible, uint wanted, uint id,
                        threadgroup float* partials) {
  uint cut = 0;
  for (uint step = 1u << 30; step > 0; step /= 4) {
    float4 counts = cb_count_reaching(keys, visible, cut, step, id, partials);
    float enough = float(wanted);
    cut += step * (counts.z >= enough   ? 3u
                   : counts.y >= enough ? 2u
                   : counts.x >= enough ? 1u
                                        : 0u);
  }
  return cut;
}

// A group of 256 threads for each row. Each writes the chosen ones of its own run of positions.
kernel void cb_index_choose(constant CbIndexArguments& args [[buffer(0)]],
                            device const uint* scores [[buffer(1)]],
                            device const uint* starts [[buffer(2)]],
                            device uint* chosen [[buffer(3)]],
                            uint row [[threadgroup_position_in_grid]],
                            uint id [[thread_index_in_threadgroup]]) {
  threadgroup float partials[3][cb_row_threads];
  threadgroup uint2 counts[cb_row_threads];  // of keys above the cut, and at it
  uint visible = cb_index_visible(args, starts, row);
  scores += ulong(row) * args.pages.capacity;
  chosen += ulong(row) * args.top_k;
  if (visible <= args.top_k) {
    for (uint place = id; place < args.top_k; place += cb_row_threads) {
      chosen[place] = place < visible ? place : 0xFFFFFFFFu;
    }
    return;
  }
  uint cut =
      cb_find_cut(scores, visible, args.top_k, id, reinterpret_cast<threadgroup float*>(partials));

  uint run = cb_ceil_div(visible, cb_row_threads);
  uint end = min((id + 1) * run, visible);
  uint2 own = uint2(0u);
  for (uint position = id * run; position < end; ++position) {
    own += uint2(scores[position] > cut ? 1u : 0u, scores[position] == cut ? 1u : 0u);
  }
  counts[id] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint2 before = uint2(0u);
  uint ties_wanted = args.top_k;
  for (uint other = 0; other < cb_row_threads; ++other) {
    before += other < id ? counts[other] : uint2(0u);
    ties_wanted -= counts[other].x;
  }
  uint place = before.x + min(before.y, ties_wanted);
  for (uint position = id * run; position < end; ++position) {
    uint key = scores[position];
    if (key > cut || (key == cut && before.y++ < ties_wanted)) {
      chosen[place++] = position;
    }
  }
}
