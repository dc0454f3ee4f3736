// Uses everything that the subset allows, so that a rule which is too strict shows.
#include <metal_stdlib>
using namespace metal;

constant uint cb_width = 32;
constant float cb_levels[2] = {0.5f, 1.5f};

struct CbShape {
  ulong offset;
  uint rows;
  float factor;
};

struct CbSampleArguments {
  CbShape shape;
  uint strides[2];
};

struct CbExpert {
  device const uchar* bytes;
};

inline void cb_add(thread float4& total, thread const float* parts, constant CbShape& shape) {
  total += fma(float4(parts[0], parts[1], 0.0f, 1), float4(shape.factor), total) * 2.0f;
}

template <uint Count, typename T>
inline T cb_sum(threadgroup const T* values) {
  T total = 0;
#pragma unroll
  for (uint i = 0; i < Count && !(total < 0); ++i) {
    total += values[i];
  }
  return total;
}

inline float cb_decode(uint2 words) {
  half2 pair = fma(as_type<half2>(words.x), half2(float2(1.0f, 2.0f)), half2(0.0f));
  return float2(pair * pair).y + float(as_type<half>(ushort(words.y))) + float(char(words.y));
}

kernel void cb_sample(constant CbSampleArguments& args [[buffer(0)]],
                      device const CbExpert* experts [[buffer(1)]], device float* out [[buffer(2)]],
                      uint group [[threadgroup_position_in_grid]],
                      uint id [[thread_index_in_threadgroup]],
                      ushort lane [[thread_index_in_simdgroup]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup float tile[2][cb_width];
  constant CbShape& shape = args.shape;
  CbExpert expert = experts[group];
  uint4 words = reinterpret_cast<device const uint4*>(expert.bytes + shape.offset)[id];
  float local[2] = {cb_decode(uint2(words.x, words.w)), -INFINITY};
  float4 total = float4(cb_levels[id % 2]);
  cb_add(total, local, shape);
  tile[simdgroup][lane] = max(sqrt(abs(total.z)), simd_shuffle_xor(total.x, 1));
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
  switch (min(simd_shuffle(popcount(id), lane), cb_width)) {
    case cb_width:
      out[simd_shuffle_up(id, 1)] = cb_sum<cb_width>(tile[0]);
      break;
    default:
      break;
  }
}
