// CUDA's runtime, with exceptions and owners.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "core/errors.h"

namespace colibri::gpu::cuda {

// `action` completes "could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw DeviceError(concat("CUDA could not ", action, ": ", cudaGetErrorString(status)));
  }
}

// For calls that change nothing when memory is short, so that the device stays usable.
inline void check_allocation(cudaError_t status, const std::string& what) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // forgets it
    throw ComputeError(concat("CUDA is out of memory for ", what));
  }
  check(status, concat("allocate ", what).c_str());
}

// A failure to release is ignored: either the next use reports it, or the process is ending.
template <auto release>
struct Releaser {
  template <typename Handle>
  void operator()(Handle handle) const {
    release(handle);
  }
};

template <typename Handle, auto release>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<release>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using DeviceMemory = Owned<void*, cudaFree>;
using PinnedMemory = Owned<void*, cudaFreeHost>;

// It waits for no other stream, not even the default one.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check_allocation(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check_allocation(cudaEventCreateWithFlags(&event, flags), "an event");
  return Event(event);
}

}  // namespace colibri::gpu::cuda
