// metal/instructions.metal for CUDA. That file says what each name means.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

// Given two constants, the compiler would take two instructions.
MSL_INLINE uint cb_select_bits(uint mask, uint first, uint second) {
  uint bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(first), "r"(mask), "r"(second));
  return bits;
}

template <typename T>
MSL_INLINE T cb_load_once(const T* place) {
  if constexpr (sizeof(T) == 16) {
    return as_type<T>(__ldcs(reinterpret_cast<const ::uint4*>(place)));
  } else if constexpr (sizeof(T) == 8) {
    return as_type<T>(__ldcs(reinterpret_cast<const ::uint2*>(place)));
  } else {
    return __ldcs(place);
  }
}

MSL_INLINE void cb_prefetch(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(place)));
}

}  // namespace msl
