// Which of our instruction sets this x86-64 processor has.
#include <cpuid.h>

#include "cpu/instruction_sets.h"

namespace colibri::cpu {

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

std::vector<const Kernels*> tuned_kernels() {
  if (has_avx2()) {
    return {&avx2::kKernels};
  }
  return {};
}

}  // namespace colibri::cpu
