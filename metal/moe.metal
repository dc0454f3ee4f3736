// The router, and the ends of the MoE block. The experts themselves are routed products.

constant uint cb_ranked_keys = 1024;  // that a threadgroup holds at once

inline float cb_route_score(constant CbRouteArguments& args, float logit) {
  return args.sigmoid != 0u ? cb_sigmoid(logit) : logit;
}

// Beyond the last expert it is the lowest, and loses every tie.
inline uint cb_route_key(constant CbRouteArguments& args, device const float* logits,
                         device const float* bias, uint expert) {
  if (expert >= args.experts) {
    return 0;
  }
  float offset = args.has_bias != 0u ? bias[expert] : 0.0f;
  return cb_sort_key(cb_route_score(args, logits[expert]) + offset);
}

// How many of `count` experts from `first` rank before this one.
inline uint cb_count_ahead(threadgroup const uint4* keys, uint first, uint count, uint key,
                           uint expert) {
  uint ahead = 0;
#pragma unroll 4
  for (uint i = 0; i < count; i += 4) {
    uint4 four = keys[i / 4];
#pragma unroll
    for (uint j = 0; j < 4; ++j) {
      uint other = cb_word(four, j);
      ahead += other > key || (other == key && first + i + j < expert) ? 1u : 0u;
    }
  }
  return ahead;
}

// A group of 256 threads for each row. Each expert finds its own rank, so none waits for the choice
// of the one before it.
kernel void cb_route(
    constant CbRouteArguments& args [[buffer(0)]], device const float* logits [[buffer(1)]],
    device const float* bias [[buffer(2)]], device uint* ids [[buffer(3)]],
    device float* weights [[buffer(4)]], device float* shared_weights [[buffer(5)]],
    device const float* expert_scales [[buffer(6)]], uint row [[threadgroup_position_in_grid]],
    uint id [[thread_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint4 keys[cb_ranked_keys / 4];
  logits += ulong(row) * args.logits_stride;
  ids += ulong(row) * args.top_k;
  weights += ulong(row) * args.top_k;
  for (uint expert = id; expert - id < args.experts; expert += cb_row_threads) {
    uint key = cb_route_key(args, logits, bias, expert);
    uint rank = 0;
    for (uint first = 0; first < args.experts; first += cb_ranked_keys) {
      uint count = min(args.experts - first, uint(cb_ranked_keys));
      if (expert == id || args.experts > cb_ranked_keys) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = id; i < cb_ceil_div(count, 4) * 4; i += cb_row_threads) {
          reinterpret_cast<threadgroup uint*>(keys)[i] =
              first + i == expert ? key : cb_route_key(args, logits, bias, first + i);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      rank += expert < args.experts ? cb_count_ahead(keys, first, count, key, expert) : args.top_k;
    }
    if (rank < args.top_k) {
      ids[rank] = expert;
      weights[rank] = logits[expert];
    }
  }
  threadgroup_barrier(mem_flags::mem_device);
  if (id >= cb_lanes) {
    return;
  }

  float shift = 0.0f;
  if (args.shared != 0u && args.normalize != 0u) {
    shift = -INFINITY;
    for (uint i = 0; i < args.top_k + args.shared; ++i) {
      shift = max(shift, logits[i < args.top_k ? ids[i] : args.experts + i - args.top_k]);
    }
    shift = min(shift, 0.0f);
  }
  float best = simd_shuffle(weights[min(lane, args.top_k - 1)], ushort(0));
  float total = 0.0f;
  float latest = 0.0f;  // of this lane, which so need not wait to read it back
  for (uint first = 0; first < args.top_k; first += cb_lanes) {
    uint count = min(args.top_k - first, uint(cb_lanes));
    float weight = 0.0f;
    if (lane < count) {
      float logit = weights[first + lane];
      weight = args.sigmoid != 0u ? cb_lifted_sigmoid(logit, shift) : cb_exp(logit - best);
      weights[first + lane] = weight;
    }
    latest = lane < count ? weight : latest;
    for (uint rank = 0; rank < count; ++rank) {
      total += simd_shuffle(weight, ushort(rank));
    }
  }
  for (uint i = 0; i < args.shared; ++i) {
    total += cb_lifted_sigmoid(logits[args.experts + i], shift);
  }
  float divisor = args.normalize != 0u ? total + 1e-20f : 1.0f;
  if (args.normalize == 0u && args.sigmoid == 0u) {
    float powers = 0.0f;
    for (uint expert = lane; expert < args.experts; expert += cb_lanes) {
      powers += cb_exp(logits[expert] - best);
    }
    divisor = cb_join_lanes(powers);
  }
  for (uint rank = lane; rank < args.top_k; rank += cb_lanes) {
    float weight = (rank + cb_lanes < args.top_k ? weights[rank] : latest) / divisor * args.scale;
    weights[rank] = args.has_scales != 0u ? weight * expert_scales[ids[rank]] : weight;
  }
  for (uint i = lane; i < args.shared; i += cb_lanes) {
    float weight = cb_lifted_sigmoid(logits[args.experts + i], shift) / divisor * args.scale;
    shared_weights[ulong(row) * args.shared + i] =
        args.has_scales != 0u ? weight * expert_scales[args.experts + i] : weight;
  }
}

// The sum of `count` over the lanes up to this one.
inline uint cb_running_count(uint count, uint lane) {
#pragma unroll
  for (ushort distance = 1; distance < cb_lanes; distance *= 2) {
    uint earlier = simd_shuffle_up(count, distance);
    count += lane >= distance ? earlier : 0u;
  }
  return count;
}

inline uint cb_slot_expert(constant CbGatherArguments& args, device const uint* ids, uint slot) {
  return slot < args.slots ? ids[slot] : cb_no_input;
}

// Sorts the slots (a row's choice of an expert) into tiles of one expert each, padded with
// cb_no_input. A simdgroup for each expert, and every 32nd slot for each lane. An expert's tiles
// start where they must if each expert before it wastes one, so no count is shared between groups.
// gathered: [slots / tile_inputs + experts, tile_inputs].
kernel void cb_moe_gather(constant CbGatherArguments& args [[buffer(0)]],
                          device const uint* ids [[buffer(1)]], device uint* gathered [[buffer(2)]],
                          uint expert [[threadgroup_position_in_grid]],
                          uint lane [[thread_index_in_simdgroup]]) {
  uint own_before = 0;
  uint own = 0;
  uint rounds = cb_ceil_div(args.slots, cb_lanes);
#pragma unroll 8
  for (uint round = 0; round < rounds; ++round) {
    uint chosen = cb_slot_expert(args, ids, round * cb_lanes + lane);
    own_before += chosen < expert ? 1u : 0u;
    own += chosen == expert ? 1u : 0u;
  }
  uint running = cb_running_count(own, lane);
  uint count = simd_shuffle(running, ushort(cb_lanes - 1));
  uint before = simd_shuffle(cb_running_count(own_before, lane), ushort(cb_lanes - 1));

  gathered += (before / args.tile_inputs + expert) * args.tile_inputs;
  uint place = running - own;
  for (uint first = lane; first < args.slots; first += 8 * cb_lanes) {
    uint chosen[8];
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      chosen[i] = cb_slot_expert(args, ids, first + i * cb_lanes);
    }
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      if (chosen[i] == expert) {
        gathered[place++] = first + i * cb_lanes;
      }
    }
  }
  uint tiles = (before + count) / args.tile_inputs - before / args.tile_inputs + 1;
  for (place = count + lane; place < tiles * args.tile_inputs; place += cb_lanes) {
    gathered[place] = cb_no_input;
  }
}

// The same for so few slots that most experts have none. A simdgroup for each slot, which fills its
// own tile if it is the first in it, and otherwise leaves it empty. gathered: [slots, tile_inputs].
kernel void cb_moe_gather_few(constant CbGatherArguments& args [[buffer(0)]],
                              device const uint* ids [[buffer(1)]],
                              device uint* gathered [[buffer(2)]],
                              uint slot [[threadgroup_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  uint expert = ids[slot];
  uint own = 0;
  uint own_before = 0;
#pragma unroll 4
  for (uint other = lane; other < args.slots; other += cb_lanes) {
    uint matches = ids[other] == expert ? 1u : 0u;
    own += matches;
    own_before += other < slot ? matches : 0u;
  }
  uint running = cb_running_count(own, lane);
  uint place = running - own;
  uint first = simd_shuffle(place + own_before, ushort(slot % cb_lanes));
  uint left = simd_shuffle(running, ushort(cb_lanes - 1)) - first;
  uint count = first % args.tile_inputs == 0 ? min(left, args.tile_inputs) : 0u;

  gathered += slot * args.tile_inputs;
  for (uint other = lane; other < args.slots; other += cb_lanes) {
    if (ids[other] == expert) {
      if (place >= first && place < first + count) {
        gathered[place - first] = other;
      }
      ++place;
    }
  }
  for (place = count + lane; place < args.tile_inputs; place += cb_lanes) {
    gathered[place] = cb_no_input;
  }
}

// Copies the gathered tiles whose experts are in memory to the front of `listed`, and empties its
// others. A simdgroup for each of those.
kernel void cb_moe_list(constant CbGatherArguments& args [[buffer(0)]],
                        device const uint* ids [[buffer(1)]],
                        device const uint* gathered [[buffer(2)]],
                        device const ulong* experts [[buffer(3)]],
                        device uint* listed [[buffer(4)]],
                        uint wanted [[threadgroup_position_in_grid]],
                        uint lane [[thread_index_in_simdgroup]]) {
  uint found = 0;  // one more than the tile
  uint passed = 0;
  for (uint first = 0; first < args.tiles && passed <= wanted; first += 4 * cb_lanes) {
    bool present[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint tile = first + i * cb_lanes + lane;
      uint slot = gathered[min(tile, args.tiles - 1) * args.tile_inputs];
      ulong address = experts[ids[slot == cb_no_input ? 0u : slot]];
      present[i] = tile < args.tiles && slot != cb_no_input && address != 0;
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      uint running = passed + cb_running_count(present[i] ? 1u : 0u, lane);
      found = present[i] && running == wanted + 1 ? first + i * cb_lanes + lane + 1 : found;
      passed = simd_shuffle(running, ushort(cb_lanes - 1));
    }
  }
  found = cb_largest_of_lanes(found, ushort(cb_lanes));
  for (uint place = lane; place < args.tile_inputs; place += cb_lanes) {
    listed[wanted * args.tile_inputs + place] =
        found == 0 ? cb_no_input : gathered[(found - 1) * args.tile_inputs + place];
  }
}

// A thread for each element.
kernel void cb_moe_sum(constant CbMoeEndArguments& args [[buffer(0)]],
                       device const float* outputs [[buffer(1)]],
                       device const float* weights [[buffer(2)]], device float* out [[buffer(3)]],
                       uint group [[threadgroup_position_in_grid]],
                       uint id [[thread_index_in_threadgroup]]) {
  CbCell at = cb_cell(group, id, args.rows.cols);
  if (at.col >= args.rows.cols) {
    return;
  }
  float sum = 0.0f;
  ulong first_slot = ulong(at.row) * args.top_k;
  for (uint first = 0; first < args.top_k; first += 8) {
    float values[8];
    float factors[8];
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      ulong slot = first_slot + min(first + i, args.top_k - 1);
      values[i] = outputs[slot * args.rows.x_stride + at.col];
      factors[i] = weights[slot];
    }
#pragma unroll
    for (uint i = 0; i < 8; ++i) {
      sum = first + i < args.top_k ? fma(factors[i], values[i], sum) : sum;
    }
  }
  out[cb_index(at, args.rows.out_stride)] = sum;
}
