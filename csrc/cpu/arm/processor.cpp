// Which of our instruction sets this arm64 processor has.
#include "cpu/instruction_sets.h"

namespace colibri::cpu {

std::vector<const Kernels*> tuned_kernels() {
  return {};
}

}  // namespace colibri::cpu
