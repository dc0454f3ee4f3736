#pragma once

#include "gpu/device.h"
#include "gpu/mac_memory.h"

namespace colibri::gpu {

// The GPU backends in this build: "metal", "cuda", both or neither.
std::vector<std::string> built_backends();

// Why the build left CUDA out, if it did.
std::string why_no_cuda();

// None but on a Mac.
std::optional<MacMemory> mac_memory();

// Whether "metal" in this build is the stand-in framework and its emulator.
bool metal_is_emulated();

// Throws DeviceError saying why the backend cannot start.
std::shared_ptr<Backend> make_backend(const std::string& name, bool exact);

// As compile_metal_kernels, in any build.
std::vector<std::string> compile_kernels();

// Gives the recording's temporaries placeholders for the memory that a GPU would take.
void count_temporaries(const Recording& recording, bool exact);

}  // namespace colibri::gpu
