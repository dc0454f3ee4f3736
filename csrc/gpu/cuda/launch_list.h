// Launches in the form that CUDA takes, to be queued one by one or as a graph.
#pragma once

#include <vector>

#include "gpu/cuda/kernels.h"
#include "gpu/cuda/runtime.h"
#include "gpu/device.h"

namespace colibri::gpu::cuda {

class LaunchList {
 public:
  LaunchList(std::vector<Launch> launches, const std::vector<Kernel>& kernels);

  void enqueue(cudaStream_t stream);

  ExecutableGraph make_graph();

 private:
  struct Call {
    Launch launch;  // owns the arguments, and keeps the buffers alive
    void* function;
    bool independent;  // of the launches that may still be running when it starts
    std::vector<std::uint8_t*> addresses;  // of the bindings

    // Where each of the function's parameters is to be copied from.
    std::vector<void*> parameters();
  };

  std::vector<Call> calls_;
  bool overlap_ = true;
};

}  // namespace colibri::gpu::cuda
