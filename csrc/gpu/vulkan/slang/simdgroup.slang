// Simdgroups of 32 lanes, on subgroups of any size.
//
// A subgroup of 64 is two simdgroups. Smaller subgroups than 32 pass their values through memory,
// and so need barriers. Vulkan has only the whole group's barrier, while each simdgroup goes its own
// way. So all waiting is done in rounds of exactly two barriers: a shuffle takes one round, and a
// simdgroup that waits for the others takes rounds until they have come. This relies on a device
// that matches barriers by their count and not by their place, which the self-check tries.

// Where a thread's word for an exchange is. The words of part 0 are not exchanged: the first counts
// the arrivals of simdgroups, at all their waits so far.
uint exchanged(uint part, uint thread) {
  return kOwnWords + part * kThreads + thread;
}

static uint thread_id;
static bool takes_rounds;
static uint expected_arrivals;

// AcquireRelease, and the memory of the group or of the device.
enum mem_flags : uint { mem_threadgroup = 0x108, mem_device = 0x148 };

// Outside the function, since cmake/metal_to_slang.py looks for the kernels that reach this flag.
static const uint kDeviceSemantics = uint(mem_flags::mem_device);

void barrier(mem_flags flags = mem_flags::mem_threadgroup) {
  static const uint kGroupSemantics = uint(mem_flags::mem_threadgroup);
  if (flags == mem_flags::mem_threadgroup) {
    spirv_asm { OpControlBarrier Workgroup Workgroup $kGroupSemantics };
  } else {
    spirv_asm { OpControlBarrier Workgroup Workgroup $kDeviceSemantics };
  }
}

void begin_kernel(uint id) {
  thread_id = id;
  takes_rounds = false;
}

void begin_shuffling_kernel(uint id) {
  thread_id = id;
  takes_rounds = kIsSplit != 0;
  expected_arrivals = 0;
  if (takes_rounds) {
    if (id == 0) {
      arena[kOwnWords] = 0;
    }
    barrier();
  }
}

void wait_in_rounds(mem_flags flags) {
  if (thread_id % 32 == 0) {
    InterlockedAdd(arena[kOwnWords], 1u);
  }
  expected_arrivals += kThreads / 32;
  bool all_came;
  do {
    barrier(flags);
    all_came = arena[kOwnWords] >= expected_arrivals;
    barrier();
  } while (!all_came);
}

void end_shuffling_kernel() {
  if (takes_rounds) {
    wait_in_rounds(mem_flags::mem_threadgroup);
  }
}

void threadgroup_barrier(mem_flags flags) {
  if (takes_rounds) {
    wait_in_rounds(flags);
  } else {
    barrier(flags);
  }
}

uint simd_shuffle(uint value, uint lane) {
  if (kIsSplit == 0) {
    uint source = (WaveGetLaneIndex() & ~31u) | lane;
    return spirv_asm {
      OpCapability GroupNonUniformShuffle;
      result : $$uint = OpGroupNonUniformShuffle Subgroup $value $source
    };
  }
  arena[exchanged(1, thread_id)] = value;
  barrier();
  value = arena[exchanged(1, (thread_id & ~31u) | lane)];
  barrier();
  return value;
}

uint shuffle_in_subgroup(uint value, uint mask) {
  return spirv_asm {
    OpCapability GroupNonUniformShuffle;
    result : $$uint = OpGroupNonUniformShuffleXor Subgroup $value $mask
  };
}

uint simd_shuffle_xor(uint value, uint mask) {
  if (kIsSplit != 0 && mask >= kSubgroupSize) {
    return simd_shuffle(value, thread_id % 32 ^ mask);
  }
  return shuffle_in_subgroup(value, mask);
}

uint simd_shuffle_up(uint value, uint distance) {
  uint lane = thread_id % 32;
  return simd_shuffle(value, lane >= distance ? lane - distance : lane);
}

float simd_shuffle(float value, uint lane) {
  return asfloat(simd_shuffle(asuint(value), lane));
}

float simd_shuffle_xor(float value, uint mask) {
  return asfloat(simd_shuffle_xor(asuint(value), mask));
}

float simd_shuffle_up(float value, uint distance) {
  return asfloat(simd_shuffle_up(asuint(value), distance));
}

uint simdgroup_of(uint id) {
  return id / 32;
}
