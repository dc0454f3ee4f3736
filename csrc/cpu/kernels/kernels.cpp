#include "cpu/kernels/kernels.h"

#include "cpu/instruction_sets.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

void execute(const Operation& operation, Workspace& workspace) {
  std::visit([&](const auto& op) { run(op, workspace); }, operation);
}

}  // namespace

extern const Kernels kKernels;
constinit const Kernels kKernels{COLIBRI_ISA_NAME, execute, convert, decode_row, rotate};

}  // namespace colibri::cpu::COLIBRI_ISA
