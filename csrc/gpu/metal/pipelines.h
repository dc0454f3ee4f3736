// The kernels of metal/, compiled for the system's GPU.
#pragma once

#import <Metal/Metal.h>

#include <map>
#include <string>

namespace colibri::gpu::metal {

inline constexpr NSUInteger kSimdWidth = 32;

struct Pipelines {
  std::map<std::string, id<MTLComputePipelineState>> built;  // by kernel name
  std::map<std::string, std::string> refused;                // optional kernels, each with why
  id<MTLComputePipelineState> finish_portion;
  std::string warnings;  // of the compiler
};

// Throws DeviceError where there is none.
id<MTLDevice> system_device();

// Compiles on the first call of the process. Throws DeviceError with the compiler's words.
const Pipelines& system_pipelines();

}  // namespace colibri::gpu::metal
