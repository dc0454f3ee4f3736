// Small kernels for testing the emulator. Those not marked as right have the fault of their name.
#include <metal_stdlib>
using namespace metal;

// Right: reverses each group's values.
kernel void cb_mirror(device float* data [[buffer(1)]], uint group [[threadgroup_position_in_grid]],
                      uint id [[thread_index_in_threadgroup]]) {
  threadgroup float values[64];
  values[id] = data[group * 64 + id];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  data[group * 64 + id] = values[63 - id];
}

// Right: the second simdgroup returns as a whole, and no barrier follows.
kernel void cb_shuffles(device float* data [[buffer(1)]],
                        uint group [[threadgroup_position_in_grid]],
                        uint id [[thread_index_in_threadgroup]]) {
  if (id >= 32) {
    return;
  }
  float own = data[group * 64 + id];
  float sum = simd_shuffle_xor(own, 5);
  sum += 100.0f * simd_shuffle_up(own, 2);
  data[group * 64 + id] = sum + 10000.0f * simd_shuffle(own, 7);
}

// Right. The factors come from memory, so that the compiler cannot do the arithmetic.
kernel void cb_rounding(device float* data [[buffer(1)]],
                        uint group [[threadgroup_position_in_grid]],
                        uint id [[thread_index_in_threadgroup]]) {
  if (group != 0 || id != 0) {
    return;
  }
  float one = data[1];
  half2 tiny = as_type<half2>(uint(one) * 0x00010001u);
  data[0] = (one * 1e-30f) * (one * 1e-10f);
  data[1] = float2(tiny + tiny * half2(2.0f)).y;
  data[2] = float2(fma(half2(one * 683.0f), half2(3.0f), tiny)).x;
}

kernel void cb_missing_barrier(device float* data [[buffer(1)]],
                               uint group [[threadgroup_position_in_grid]],
                               uint id [[thread_index_in_threadgroup]]) {
  threadgroup float values[64];
  values[id] = data[group * 64 + id];
  data[group * 64 + id] = values[(simd_shuffle_xor(id, 1) + 32) % 64];
}

kernel void cb_divergent_shuffle(device float* data [[buffer(1)]],
                                 uint id [[thread_index_in_threadgroup]]) {
  if (id % 2 == 0) {
    data[id] = simd_shuffle_xor(1.0f, 1);
  } else {
    data[id] = simd_shuffle_xor(2.0f, 1);
  }
}

kernel void cb_return_before_shuffle(device float* data [[buffer(1)]],
                                     uint id [[thread_index_in_threadgroup]]) {
  if (id == 40) {
    return;
  }
  data[id] = simd_shuffle_xor(1.0f, 1);
}

kernel void cb_return_before_barrier(device float* data [[buffer(1)]],
                                     uint id [[thread_index_in_threadgroup]]) {
  if (id >= 32) {
    return;
  }
  threadgroup_barrier(mem_flags::mem_device);
}

kernel void cb_missing_lane(device float* data [[buffer(1)]],
                            uint id [[thread_index_in_threadgroup]]) {
  data[id] = simd_shuffle(1.0f, 32);
}

kernel void cb_threadgroup_overflow(device float* data [[buffer(1)]],
                                    uint id [[thread_index_in_threadgroup]]) {
  threadgroup float values[63];
  threadgroup float* own = values + id;
  *own = 1.0f;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  data[id] = values[0];
}

kernel void cb_misaligned_vector(device float* data [[buffer(1)]],
                                 uint id [[thread_index_in_threadgroup]]) {
  float4 four = *reinterpret_cast<device const float4*>(data + 1);
  data[id] = four.x + four.w;
}

kernel void cb_last_writer_wins(device float* data [[buffer(1)]],
                                uint group [[threadgroup_position_in_grid]],
                                uint id [[thread_index_in_threadgroup]]) {
  data[0] = float(group * 64 + id);
}

// Right: a group's values as a matrix of 8 by 8, times its transpose.
kernel void cb_matrix_square(device float* data [[buffer(1)]],
                             uint group [[threadgroup_position_in_grid]],
                             uint id [[thread_index_in_threadgroup]]) {
  threadgroup half values[64];
  threadgroup float products[64];
  values[id] = half(data[group * 64 + id]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_half8x8 left, right;
  simdgroup_load(left, values, ulong(8), ulong2(0, 0), false);
  simdgroup_load(right, values, ulong(8), ulong2(0, 0), true);
  simdgroup_float8x8 sums = make_filled_simdgroup_matrix<float, 8, 8>(1.0f);
  simdgroup_multiply_accumulate(sums, left, right, sums);
  simdgroup_store(sums, products, ulong(8), ulong2(0, 0), false);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  data[group * 64 + id] = products[id];
}

kernel void cb_matrix_of_each_lane(device float* data [[buffer(1)]],
                                   uint id [[thread_index_in_threadgroup]]) {
  threadgroup half values[128];
  simdgroup_half8x8 matrix;
  simdgroup_load(matrix, values + id, ulong(8), ulong2(0, 0), false);
}
