// How a kernel keeps its place among the launches around it.
//
// From Hopper on, a graph may start a launch before the one ahead of it has ended. Elsewhere, and
// outside such a graph, launches do not overlap and these two do nothing.
#pragma once

#include "gpu/cuda/msl_types.h"

namespace msl {

// `independent`: of the launches that may still be running.
MSL_INLINE void await_inputs([[maybe_unused]] bool independent) {
#if __CUDA_ARCH__ >= 900
  if (!independent) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Launches end in order, so that a wait for this one covers all before it.
MSL_INLINE void end_launch([[maybe_unused]] bool independent) {
#if __CUDA_ARCH__ >= 900
  if (independent && blockIdx.x == gridDim.x - 1) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
#endif
}

}  // namespace msl
