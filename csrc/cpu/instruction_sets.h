// The kernels of csrc/cpu/kernels are compiled once for each instruction set, and one build is
// chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "core/operations.h"
#include "cpu/workspace.h"

namespace colibri::cpu {

struct Kernels {
  const char* name;
  void (*execute)(const Operation& operation, Workspace& workspace);

  // These three give the same bytes in every build.
  // From a float format to any other but MXFP4. Throws InputError if a weight cannot be encoded.
  void (*convert)(const MatrixView& source, const MutableMatrixView& target);
  void (*decode_row)(const MatrixView& matrix, Index row, float* out);
  void (*rotate)(const float* x, std::span<const float> factors, float* out);
};

// Those that this processor can run, the fastest first.
std::vector<const Kernels*> supported_kernels();

// Those of them that are not portable. Each architecture has a folder that defines this.
std::vector<const Kernels*> tuned_kernels();

inline const Kernels& best_kernels() {
  return *supported_kernels().front();
}

}  // namespace colibri::cpu
