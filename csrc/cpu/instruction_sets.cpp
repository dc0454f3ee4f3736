#include "cpu/instruction_sets.h"

namespace colibri::cpu {

namespace portable {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  static const std::vector<const Kernels*> kTuned = tuned_kernels();  // slow in a virtual machine
  std::vector<const Kernels*> supported = kTuned;
  supported.push_back(&portable::kKernels);
  return supported;
}

}  // namespace colibri::cpu
