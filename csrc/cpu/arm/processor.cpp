// Which of our instruction sets this arm64 processor has.
#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#include "cpu/instruction_sets.h"

namespace colibri::cpu {

namespace dotprod {
extern const Kernels kKernels;
}
namespace i8mm {
extern const Kernels kKernels;
}

namespace {

#if defined(__APPLE__)

bool has_feature(const char* name) {
  int present = 0;
  std::size_t size = sizeof(present);
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present != 0;
}

bool has_dotprod() {
  return true;  // since the M1, though macOS 11 has no name to ask by
}

bool has_i8mm() {
  return has_feature("hw.optional.arm.FEAT_I8MM");
}

#else

// The bits are spelled out because older C libraries lack their names.
bool has_dotprod() {
  return (getauxval(AT_HWCAP) & (1 << 20)) != 0;  // HWCAP_ASIMDDP
}

bool has_i8mm() {
  return (getauxval(AT_HWCAP2) & (1 << 13)) != 0;  // HWCAP2_I8MM
}

#endif

}  // namespace

std::vector<const Kernels*> tuned_kernels() {
  if (!has_dotprod()) {
    return {};
  }
  if (!has_i8mm()) {
    return {&dotprod::kKernels};
  }
  return {&i8mm::kKernels, &dotprod::kKernels};
}

}  // namespace colibri::cpu
