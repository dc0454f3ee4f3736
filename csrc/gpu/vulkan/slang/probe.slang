// Finds out what a device does where Vulkan leaves it the choice. See csrc/gpu/vulkan/shaders.h.

[vk::binding(0, 0)] ConstantBuffer<Record<uint, 2>, ScalarDataLayout> probe_record;

// For thread 0: whether shuffles reach exactly the threads that the kernels take them to reach.
bool lanes_meet(uint id) {
  uint lanes = min(kSubgroupSize, 32u);
  uint met = 1u << id;
  for (uint distance = 1; distance < lanes; distance *= 2) {
    met |= shuffle_in_subgroup(met, distance);
  }
  return met == ~0u >> (32 - lanes);
}

// A product with the reciprocal, which is the usual shortcut, fails on about one in four.
bool rounds_quotients(uint id) {
  uint differs = 0;
  for (uint i = 0; i < 256; ++i) {
    uint seed = (32 * i + id + 1) * 2654435761u;
    float a = asfloat(kOne | (seed >> 9));
    float b = asfloat(kOne | ((seed * seed) >> 9));
    differs |= asuint(own_quotient(a, b)) ^ asuint(divide(a, b));
  }
  for (uint distance = 1; distance < min(kSubgroupSize, 32u); distance *= 2) {
    differs |= shuffle_in_subgroup(differs, distance);
  }
  return differs == 0;
}

[numthreads(kThreads, 1, 1)]
void cb_probe_entry(uint id : SV_GroupIndex) {
  begin_kernel(id);
  float* inputs = (float*)probe_record.addresses[0];
  uint* findings = (uint*)probe_record.addresses[1];
  // The square is 1 + 2^-11 + 2^-24, and a rounded product loses the last.
  bool fuses = asuint(fma(inputs[0], inputs[0], inputs[1])) == 0x3A000400u;
  bool flushes = asuint(inputs[2] * inputs[3]) == 0u;
  uint found = (fuses ? kFusesFma : 0u) | (flushes ? kFlushesDenormals : 0u) |
               (has_known_fragments() ? kKnownFragments : 0u) | (lanes_meet(id) ? kLanesMeet : 0u);
  found |= rounds_quotients(id) ? kRoundsQuotients : 0u;
  if (id == 0) {
    findings[0] = found;
  }
}
