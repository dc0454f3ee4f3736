// The router, and the ends of the MoE block. The experts themselves are routed products.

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
#pragma unroll 8
  for (uint expert = lane; expert < experts; expert += cb_lanes) {
    uint key = keys[expert];
    bool open = is_first || key < previous.key || (key == previous.key && expert > previous.expert);
    if (open && (key > own.key || own.expert == cb_no_input)) {
      own.key = key;
      own.expert = expert;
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

// A simdgroup for each row. A lane reads back only those keys and weights that it wrote itself.
// keys: [rows, experts], for working.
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
  float first_score = 0.0f;
  float total = 0.0f;
  for (uint rank = 0; rank < args.top_k; ++rank) {
    choice = cb_next_choice(keys, args.experts, choice, rank == 0, lane);
    float score = cb_route_score(args, logits[choice.expert]);
    first_score = rank == 0 ? score : first_score;
    float weight = args.sigmoid != 0u ? score : cb_exp(score - first_score);
    total += weight;
    if (rank % cb_lanes == lane) {
      ids[rank] = choice.expert;
      weights[rank] = weight;
    }
  }
  float divisor = args.normalize != 0u ? total + 1e-20f : 1.0f;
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

// Sorts the slots (a row's choice of an expert) into tiles of one expert each, padded with
// cb_no_input. A simdgroup for each expert, and a run of the slots for each lane. An expert's tiles
// start where they must if each expert before it wastes one, so no count is shared between groups.
// gathered: [slots / 8 + experts, 8].
kernel void cb_moe_gather(constant CbGatherArguments& args [[buffer(0)]],
                          device const uint* ids [[buffer(1)]], device uint* gathered [[buffer(2)]],
                          uint expert [[threadgroup_position_in_grid]],
                          uint lane [[thread_index_in_simdgroup]]) {
  uint run = cb_ceil_div(args.slots, cb_lanes);
  uint end = min((lane + 1) * run, args.slots);
  uint own_before = 0;
  uint own = 0;
  for (uint slot = lane * run; slot < end; ++slot) {
    own_before += ids[slot] < expert ? 1u : 0u;
    own += ids[slot] == expert ? 1u : 0u;
  }
  uint running = cb_running_count(own, lane);
  uint count = simd_shuffle(running, ushort(cb_lanes - 1));
  uint before = simd_shuffle(cb_running_count(own_before, lane), ushort(cb_lanes - 1));

  gathered += (before / cb_tile_inputs + expert) * cb_tile_inputs;
  uint place = running - own;
  for (uint slot = lane * run; slot < end; ++slot) {
    if (ids[slot] == expert) {
      gathered[place++] = slot;
    }
  }
  uint tiles = (before + count) / cb_tile_inputs - before / cb_tile_inputs + 1;
  for (place = count + lane; place < tiles * cb_tile_inputs; place += cb_lanes) {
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
#pragma unroll 8
  for (uint rank = 0; rank < args.top_k; ++rank) {
    ulong slot = ulong(at.row) * args.top_k + rank;
    sum = fma(weights[slot], outputs[slot * args.rows.x_stride + at.col], sum);
  }
  out[cb_index(at, args.rows.out_stride)] = sum;
}
