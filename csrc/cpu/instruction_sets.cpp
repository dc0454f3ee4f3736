#include "cpu/instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace colibri::cpu {

namespace portable {
extern const Kernels kKernels;
}

#if defined(__x86_64__)

namespace avx2 {
extern const Kernels kKernels;
}

namespace {

bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

}  // namespace

#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  static const bool kHasAvx2 = has_avx2();  // asking is slow in a virtual machine
  if (kHasAvx2) {
    supported.push_back(&avx2::kKernels);
  }
#endif
  supported.push_back(&portable::kKernels);
  return supported;
}

}  // namespace colibri::cpu
