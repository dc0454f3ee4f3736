#pragma once

#include "gpu/device.h"
#include "gpu/mac_memory.h"

namespace colibri::gpu {

// The GPU backends in this build: any of "metal", "cuda" and "vulkan".
std::vector<std::string> built_backends();

// Why the build left that backend out, if it did.
std::string why_no_cuda();
std::string why_no_vulkan();

// Throws DeviceError if Vulkan itself cannot start.
std::vector<VulkanDevice> vulkan_devices();

// None but on a Mac.
std::optional<MacMemory> mac_memory();

// Whether "metal" in this build is the stand-in framework and its emulator.
bool metal_is_emulated();

// Throws DeviceError saying why the backend cannot start. Only Vulkan reads the last two: an index
// from `vulkan_devices`, and where to keep compiled pipelines.
std::shared_ptr<Backend> make_backend(const std::string& name, bool exact, int device_index = 0,
                                      const CacheFolder& cache_folder = {});

// As compile_metal_kernels, in any build.
std::vector<std::string> compile_kernels();

// Gives the recording's temporaries placeholders for the memory that a GPU would take.
void count_temporaries(const Recording& recording, bool exact);

}  // namespace colibri::gpu
