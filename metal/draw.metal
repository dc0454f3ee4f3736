// The draw of a reply's next token, in three launches of 256 threads for each block of a row's
// tokens, or for each row. colibri::Draw defines it. A float4 holds one number for each try.

constant uint cb_draw_block = 8 * cb_row_threads;
constant uint cb_draw_simdgroups = cb_row_threads / cb_lanes;
constant uint cb_most_forbidden = 21;

struct CbDrawRequest {
  float inverse_temperature;
  float shares[2][4];
  uint known;
  uint forbidden_count;
  uint forbidden[cb_most_forbidden];
};

struct CbDrawResult {
  float is_finite;
  float best;
  float total;
  float unused;
  float tries[4][4];
};

struct CbDrawMemory {
  float4 sums[cb_draw_simdgroups];
  uint4 largest[cb_draw_simdgroups];
};

inline uint4 cb_larger4(uint4 a, uint4 b) {
  return uint4(max(a.x, b.x), max(a.y, b.y), max(a.z, b.z), max(a.w, b.w));
}

// All threads get the result, as in the next two.
inline uint4 cb_largest_of_threads(uint4 own, uint id, threadgroup CbDrawMemory& memory) {
  ushort lanes = ushort(cb_lanes);
  own = uint4(cb_largest_of_lanes(own.x, lanes), cb_largest_of_lanes(own.y, lanes),
              cb_largest_of_lanes(own.z, lanes), cb_largest_of_lanes(own.w, lanes));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id % cb_lanes == 0) {
    memory.largest[id / cb_lanes] = own;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < cb_draw_simdgroups; ++i) {
    own = cb_larger4(own, memory.largest[i]);
  }
  return own;
}

inline float4 cb_sum_of_threads(float4 own, uint id, threadgroup CbDrawMemory& memory) {
#pragma unroll
  for (ushort distance = 16; distance > 0; distance /= 2) {
    own += cb_shuffle_xor4(own, distance);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id % cb_lanes == 0) {
    memory.sums[id / cb_lanes] = own;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float4 total = float4(0.0f);
  for (uint i = 0; i < cb_draw_simdgroups; ++i) {
    total += memory.sums[i];
  }
  return total;
}

// The weight of the threads before this one, and that of all.
inline float2 cb_running_weight(float own, uint id, threadgroup CbDrawMemory& memory) {
  uint lane = id % cb_lanes;
#pragma unroll
  for (ushort distance = 1; distance < cb_lanes; distance *= 2) {
    float earlier = simd_shuffle_up(own, distance);
    own += lane >= distance ? earlier : 0.0f;
  }
  float earlier = simd_shuffle_up(own, ushort(1));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane == cb_lanes - 1) {
    memory.sums[id / cb_lanes] = float4(own);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float2 weights = float2(lane == 0 ? 0.0f : earlier, 0.0f);
  for (uint i = 0; i < cb_draw_simdgroups; ++i) {
    weights.x += i < id / cb_lanes ? memory.sums[i].x : 0.0f;
    weights.y += memory.sums[i].x;
  }
  return weights;
}

// A try keeps the last index that has a weight, and whose predecessors do not pass its target.
inline uint4 cb_offer(uint4 kept, uint index, float weight, float before, float4 targets) {
  bool open = weight > 0.0f;
  return uint4(
      open && before <= targets.x ? index : kept.x, open && before <= targets.y ? index : kept.y,
      open && before <= targets.z ? index : kept.z, open && before <= targets.w ? index : kept.w);
}

inline float4 cb_shares(device const CbDrawRequest* request, uint level) {
  return float4(request->shares[level][0], request->shares[level][1], request->shares[level][2],
                request->shares[level][3]);
}

// A thread's eight logits, with minus infinity for those that are ruled out. Returns whether all
// were finite.
inline bool cb_load_allowed(constant CbDrawArguments& args, device const float* logits,
                            device const CbDrawRequest* request, uint first, thread float* own) {
  bool is_finite = true;
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    float logit = logits[min(first + i, args.tokens - 1)];
    is_finite = is_finite && cb_magnitude(logit) < 0x7F800000u;
    own[i] = first + i < min(request->known, args.tokens) ? logit : -INFINITY;
  }
  for (uint j = 0; j < min(request->forbidden_count, uint(cb_most_forbidden)); ++j) {
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      own[i] = first + i == request->forbidden[j] ? -INFINITY : own[i];
    }
  }
  return is_finite;
}

inline float cb_token_weight(device const CbDrawRequest* request, float logit, float highest) {
  return logit > -INFINITY ? cb_exp((logit - highest) * request->inverse_temperature) : 0.0f;
}

inline float cb_of_sort_key(uint key) {
  return as_type<float>((key & 0x80000000u) != 0u ? key & 0x7FFFFFFFu : ~key);
}

// The highest of the threads' logits, the lowest id that has it, and whether all are finite.
inline void cb_find_best(float logit, uint token, bool is_finite, uint id,
                         threadgroup CbDrawMemory& memory, thread CbDrawBlock& found) {
  uint key = cb_sort_key(logit);
  uint4 largest = cb_largest_of_threads(uint4(key, is_finite ? 0u : 1u, 0u, 0u), id, memory);
  found.highest = cb_of_sort_key(largest.x);
  found.is_finite = 1 - largest.y;
  found.best = ~cb_largest_of_threads(uint4(key == largest.x ? ~token : 0u), id, memory).x;
}

// Each block finds the token that each try would take, should it choose this block.
kernel void cb_draw_in_blocks(constant CbDrawArguments& args [[buffer(0)]],
                              device const float* logits [[buffer(1)]],
                              device const CbDrawRequest* requests [[buffer(2)]],
                              device CbDrawBlock* blocks [[buffer(3)]],
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbDrawMemory memory[1];
  uint row = group / args.blocks;
  device const CbDrawRequest* request = requests + row;
  uint first = group % args.blocks * cb_draw_block + 8 * id;
  float own[8];
  bool is_finite =
      cb_load_allowed(args, logits + ulong(row) * args.logits_stride, request, first, own);
  float highest = own[0];
  uint best = first;
#pragma unroll
  for (uint i = 1; i < 8; ++i) {
    best = own[i] > highest ? first + i : best;
    highest = max(highest, own[i]);
  }
  CbDrawBlock block;
  cb_find_best(highest, best, is_finite, id, memory[0], block);

  float weight = 0.0f;
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    own[i] = cb_token_weight(request, own[i], block.highest);
    weight += own[i];
  }
  float2 running = cb_running_weight(weight, id, memory[0]);
  float4 targets = cb_shares(request, 1) * running.y;
  uint4 picks = uint4(0u);
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    picks = cb_offer(picks, first + i, own[i], running.x, targets);
    running.x += own[i];
  }
  picks = cb_largest_of_threads(picks, id, memory[0]);
  if (id < 4) {
    blocks[group].picks[id] = cb_word(picks, id);
  }
  if (id == 0) {
    blocks[group].is_finite = block.is_finite;
    blocks[group].best = block.best;
    blocks[group].highest = block.highest;
    blocks[group].total = running.y;
  }
}

// The whole row as one block, from a thread for each of its blocks.
inline CbDrawBlock cb_join_blocks(uint count, device const CbDrawRequest* request,
                                  device const CbDrawBlock* blocks, uint id,
                                  threadgroup CbDrawMemory& memory) {
  device const CbDrawBlock* own = blocks + min(id, count - 1);
  CbDrawBlock row = {};
  cb_find_best(own->highest, own->best, own->is_finite != 0u, id, memory, row);
  float weight =
      id < count ? own->total * cb_token_weight(request, own->highest, row.highest) : 0.0f;
  float2 running = cb_running_weight(weight, id, memory);
  float4 targets = cb_shares(request, 0) * running.y;
  uint4 chosen =
      cb_largest_of_threads(cb_offer(uint4(0u), id, weight, running.x, targets), id, memory);
  row.total = running.y;
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    row.picks[i] = blocks[cb_word(chosen, i)].picks[i];
  }
  return row;
}

// Each block works out the tries for itself, and weighs those of its tokens that rank before them.
// The first also writes all of the result but for those sums.
kernel void cb_draw_ranks(constant CbDrawArguments& args [[buffer(0)]],
                          device const float* logits [[buffer(1)]],
                          device const CbDrawRequest* requests [[buffer(2)]],
                          device CbDrawBlock* blocks [[buffer(3)]],
                          device CbDrawResult* results [[buffer(4)]],
                          uint group [[threadgroup_position_in_grid]],
                          uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbDrawMemory memory[1];
  uint row = group / args.blocks;
  device const CbDrawRequest* request = requests + row;
  logits += ulong(row) * args.logits_stride;
  uint first = group % args.blocks * cb_draw_block + 8 * id;
  float own[8];
  cb_load_allowed(args, logits, request, first, own);
  CbDrawBlock whole =
      cb_join_blocks(args.blocks, request, blocks + row * args.blocks, id, memory[0]);
  float4 picked = float4(logits[whole.picks[0]], logits[whole.picks[1]], logits[whole.picks[2]],
                         logits[whole.picks[3]]);

  float4 counts = float4(0.0f);
  float4 weights = float4(0.0f);
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    float leads[4];
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      float logit = cb_component(picked, j);
      leads[j] = own[i] > logit || (own[i] == logit && first + i < whole.picks[j]) ? 1.0f : 0.0f;
    }
    float4 four = float4(leads[0], leads[1], leads[2], leads[3]);
    counts += four;
    weights += four * cb_token_weight(request, own[i], whole.highest);
  }
  counts = cb_sum_of_threads(counts, id, memory[0]);
  weights = cb_sum_of_threads(weights, id, memory[0]);
  if (id < 4) {
    blocks[group].count_before[id] = cb_component(counts, id);
    blocks[group].weight_before[id] = cb_component(weights, id);
  }
  if (id == 0 && group % args.blocks == 0) {
    device CbDrawResult* result = results + row;
    result->is_finite = float(whole.is_finite);
    result->best = float(whole.best);
    result->total = whole.total;
    result->unused = 0.0f;
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      result->tries[j][0] = float(whole.picks[j]);
      result->tries[j][1] = cb_token_weight(request, cb_component(picked, j), whole.highest);
    }
  }
}

kernel void cb_draw_sums(constant CbDrawArguments& args [[buffer(0)]],
                         device const CbDrawBlock* blocks [[buffer(1)]],
                         device CbDrawResult* results [[buffer(2)]],
                         uint row [[threadgroup_position_in_grid]],
                         uint id [[thread_index_in_threadgroup]]) {
  threadgroup CbDrawMemory memory[1];
  device const CbDrawBlock* own = blocks + (row * args.blocks + min(id, args.blocks - 1));
  float used = id < args.blocks ? 1.0f : 0.0f;
  float4 counts = float4(own->count_before[0], own->count_before[1], own->count_before[2],
                         own->count_before[3]) *
                  used;
  float4 weights = float4(own->weight_before[0], own->weight_before[1], own->weight_before[2],
                          own->weight_before[3]) *
                   used;
  counts = cb_sum_of_threads(counts, id, memory[0]);
  weights = cb_sum_of_threads(weights, id, memory[0]);
  if (id < 4) {
    results[row].tries[id][2] = cb_component(counts, id);
    results[row].tries[id][3] = cb_component(weights, id);
  }
}
