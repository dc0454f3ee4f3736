// The part of Metal's standard library that needs CUDA's own instructions.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

MSL_INLINE half::half(float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
}

MSL_INLINE half::operator float() const {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Spelling out the rounding forbids fusing a product with a sum. Subnormals are kept.
#define MSL_HALF2_OPERATOR(op, instruction)                                                        \
  MSL_INLINE half2 operator op(half2 a, half2 b) {                                                 \
    uint result;                                                                                   \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(as_type<uint>(a)), "r"(as_type<uint>(b))); \
    return as_type<half2>(result);                                                                 \
  }

MSL_HALF2_OPERATOR(+, "add.rn.f16x2")
MSL_HALF2_OPERATOR(-, "sub.rn.f16x2")
MSL_HALF2_OPERATOR(*, "mul.rn.f16x2")
#undef MSL_HALF2_OPERATOR

MSL_INLINE half2 fma(half2 a, half2 b, half2 c) {
  uint result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;"
      : "=r"(result)
      : "r"(as_type<uint>(a)), "r"(as_type<uint>(b)), "r"(as_type<uint>(c)));
  return as_type<half2>(result);
}

// Within two units of the last place, and so for fast arithmetic alone.
MSL_INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MSL_INLINE uint popcount(uint x) {
  return __popc(x);
}

// Stands for a reinterpret_cast to a `device` pointer. Of an address read from a table, nvcc cannot
// tell that it is not in shared memory, and would keep its loads behind every store to that.
template <typename Pointer, typename From>
MSL_INLINE Pointer device_cast(From* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Pointer>(address);
}

// A conversion, unlike an assumption, still holds after a choice between two pointers.
template <typename Pointer>
MSL_INLINE Pointer device_cast(ulong address) {
  ulong global;  // by assembly, or the compiler would cancel the two conversions
  asm("cvta.to.global.u64 %0, %1;" : "=l"(global) : "l"(address));
  return static_cast<Pointer>(__cvta_global_to_generic(global));
}

constexpr uint kAllLanes = 0xFFFFFFFF;

template <typename T>
MSL_INLINE T simd_shuffle(T value, ushort lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <typename T>
MSL_INLINE T simd_shuffle_xor(T value, ushort mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

template <typename T>
MSL_INLINE T simd_shuffle_up(T value, ushort distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

// The shuffle shows the compiler that all lanes have the same, and so take the same branches.
MSL_INLINE uint simdgroup_of(uint thread) {
  return simd_shuffle(thread / 32, 0);
}

// CUDA's barrier orders both kinds of memory.
MSL_INLINE void threadgroup_barrier(mem_flags) {
  __syncthreads();
}

}  // namespace msl
