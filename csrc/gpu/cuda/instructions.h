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

// The table is a constant, and so are its four words. A permutation picks four of eight bytes, each
// by the low three bits of a nibble. A second one picks between the table's halves.
MSL_INLINE uint2 cb_look_up_nibbles(const uint* table, uint word) {
  const auto four = [&](int i) {
    return table[i] | table[i + 1] << 8 | table[i + 2] << 16 | table[i + 3] << 24;
  };
  const auto entries = [&](uint picks, uint halves) {
    return __byte_perm(__byte_perm(four(0), four(4), picks), __byte_perm(four(8), four(12), picks),
                       halves);
  };
  const uint picks = word & 0x77777777;
  const uint halves = cb_select_bits(0x44444444, word >> 1, 0x32103210);
  const uint first = entries(picks, halves);
  const uint second = entries(picks >> 16, halves >> 16);
  return uint2(__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531));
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

MSL_INLINE uint cb_hidden_zero() {
  return 0;
}

}  // namespace msl
