// Small kernels for checking the stand-in and the host.
#include <metal_stdlib>
using namespace metal;

struct CbCountArguments {
  uint count;
  uint amount;
};

struct CbAddress {
  device uint* words;
};

kernel void cb_add(constant CbCountArguments& args [[buffer(0)]],
                   device const uint* source [[buffer(1)]], device uint* out [[buffer(2)]],
                   uint index [[thread_index_in_threadgroup]]) {
  if (index < args.count) {
    out[index] = source[index] + args.amount;
  }
}

kernel void cb_read_through(constant CbCountArguments& args [[buffer(0)]],
                            device const CbAddress* table [[buffer(1)]],
                            device uint* out [[buffer(2)]],
                            uint index [[thread_index_in_threadgroup]]) {
  if (index < args.count) {
    out[index] = table[0].words[index] + args.amount;
  }
}

kernel void cb_write_through(constant CbCountArguments& args [[buffer(0)]],
                             device const CbAddress* table [[buffer(1)]],
                             device const uint* source [[buffer(2)]],
                             uint index [[thread_index_in_threadgroup]]) {
  if (index < args.count) {
    table[0].words[index] = source[index] + args.amount;
  }
}

// Leaves the index of the group that ran last.
kernel void cb_last_group(constant CbCountArguments& args [[buffer(0)]],
                          device uint* out [[buffer(1)]],
                          uint group [[threadgroup_position_in_grid]]) {
  out[0] = group + args.amount;
}

// Each group adds to its own word.
kernel void cb_count_groups(constant CbCountArguments& args [[buffer(0)]],
                            device uint* counts [[buffer(1)]],
                            uint group [[threadgroup_position_in_grid]],
                            uint index [[thread_index_in_threadgroup]]) {
  if (index == 0) {
    counts[group] += args.amount;
  }
}
