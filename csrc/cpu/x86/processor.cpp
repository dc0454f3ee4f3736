// Which of our instruction sets this x86-64 processor has.
#include <cpuid.h>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/instruction_sets.h"

namespace colibri::cpu {

namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}

namespace {

bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

#if defined(COLIBRI_BUILDS_AVX512)
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

#if defined(COLIBRI_BUILDS_AMX)
// Linux lets a process use tiles only once it has asked. The answer holds for all its threads.
bool request_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr long kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_amx() {
  constexpr unsigned kBf16AndTile = 1u << 22 | 1u << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTile) == kBf16AndTile && request_tiles();
}
#endif

}  // namespace

std::vector<const Kernels*> tuned_kernels() {
  std::vector<const Kernels*> kernels;
#if defined(COLIBRI_BUILDS_AMX)
  if (has_amx()) {
    kernels.push_back(&amx::kKernels);
  }
#endif
#if defined(COLIBRI_BUILDS_AVX512)
  if (has_avx512()) {
    kernels.push_back(&avx512::kKernels);
  }
#endif
  if (has_avx2()) {
    kernels.push_back(&avx2::kKernels);
  }
  return kernels;
}

}  // namespace colibri::cpu
