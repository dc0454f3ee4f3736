// The kernels of metal/, compiled for the system's GPU.
#pragma once

#import <Metal/Metal.h>

#include <map>
#include <string>

namespace colibri::gpu::metal {

using Pipelines = std::map<std::string, id<MTLComputePipelineState>>;  // by kernel name

// Throws DeviceError where there is none.
id<MTLDevice> system_device();

// Compiles on the first call of the process. Throws DeviceError with the compiler's words.
const Pipelines& system_pipelines();

}  // namespace colibri::gpu::metal
