// The router, and the ends of the MoE block. The experts themselves are routed products.

constant uint cb_keys_at_once = 4;  // of a lane, whose loads are in flight together

struct CbChoice {
  uint key;
  uint expert;
};

// The best expert that ranks after `previous`, for every lane.
inline CbChoice cb_next_choice(device const uint* keys, uint experts, CbChoice previous,
                               bool is_first, uint lane) {
  CbChoice own;
  own.key = 0;
  own.expert = cb_no_input;
  for (uint first = lane; first < experts; first += cb_keys_at_once * cb_lanes) {
    uint loaded[cb_keys_at_once];
#pragma unroll
    for (uint i = 0; i < cb_keys_at_once; ++i) {
      loaded[i] = first + i * cb_lanes < experts ? keys[first + i * cb_lanes] : 0u;
    }
#pragma unroll
    for (uint i = 0; i < cb_keys_at_once; ++i) {
      uint key = loaded[i];
      uint expert = first + i * cb_lanes;
      bool open =
          is_first || key < previous.key || (key == previous.key && expert > previous.expert);
      if (expert < experts && open && (key > own.key || own.expert == cb_no_input)) {
        own.key = key;
        own.expert = expert;
      }
    }
  }
  for (ushort distance = 16; distance > 0; distance /= 2) {
    uint key = simd_shuffle_xor(own.key, distance);
    uint expert = simd_shuffle_xor(own.expert, distance);
    if (key > own.key || (key == own.key && expert < own.expert)) {
      own.key = key;
      own.expert = expert;
    }
  }
  return own;
}

inline float cb_route_score(constant CbRouteArguments& args, float logit) {
  return args.sigmoid != 0u ? cb_sigmoid(logit) : logit;
}

// A simdgroup for each row. A lane reads back only those keys, ids and weights that it wrote
// itself. keys: [rows, experts], for working.
kernel void cb_route(constant CbRouteArguments& args [[buffer(0)]],
                     device const float* logits [[buffer(1)]],
                     device const float* bias [[buffer(2)]], device uint* keys [[buffer(3)]],
                     device uint* ids [[buffer(4)]], device float* weights [[buffer(5)]],
                     uint row [[threadgroup_position_in_grid]],
                     uint lane [[thread_index_in_simdgroup]]) {
  logits += ulong(row) * args.logits_stride;
  keys += ulong(row) * args.experts;
  ids += ulong(row) * args.top_k;
  weights += ulong(row) * args.top_k;
#pragma unroll 4
  for (uint expert = lane; expert < args.experts; expert += cb_lanes) {
    float offset = args.has_bias != 0u ? bias[expert] : 0.0f;
    keys[expert] = cb_sort_key(cb_route_score(args, logits[expert]) + offset);
  }

  CbChoice choice;
  choice.key = 0;
  choice.expert = 0;
  uint best = 0;
  for (uint rank = 0; rank < args.top_k; ++rank) {
    choice = cb_next_choice(keys, args.experts, choice, rank == 0, lane);
    best = rank == 0 ? choice.expert : best;
    if (rank % cb_lanes == lane) {
      ids[rank] = choice.expert;
    }
  }

  float total = 0.0f;
  for (uint first = 0; first < args.top_k; first += cb_lanes) {
    uint count = min(args.top_k - first, uint(cb_lanes));
    float weight = 0.0f;
    if (lane < count) {
      float logit = logits[ids[first + lane]];
      weight = args.sigmoid != 0u ? cb_sigmoid(logit) : cb_exp(logit - logits[best]);
      weights[first + lane] = weight;
    }
    for (uint rank = 0; rank < count; ++rank) {
      total += simd_shuffle(weight, ushort(rank));
    }
  }
  float divisor = args.normalize != 0u ? total + 1e-20f : 1.0f;
  if (args.normalize == 0u && args.sigmoid == 0u) {
    float powers = 0.0f;
    for (uint expert = lane; expert < args.experts; expert += cb_lanes) {
      powers += cb_exp(logits[expert] - logits[best]);
    }
    divisor = cb_join_lanes(powers);
  }
  for (uint rank = lane; rank < args.top_k; rank += cb_lanes) {
    weights[rank] = weights[rank] / divisor * args.scale;
  }
}

// The sum of `count` over the lanes up to this one.
inline uint cb_running_count(uint count, uint lane) {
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
