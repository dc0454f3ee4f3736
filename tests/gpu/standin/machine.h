// The Mac that the stand-in plays, as environment variables describe it.
//
//   COLIBRI_STANDIN_MACOS            Its version: 15. An earlier one has no residency sets.
//   COLIBRI_STANDIN_MEMORY_GB        Its memory, in GiB, of which other programs take 6. Without
//                                    this it has this machine's memory, and no Mach counters.
//   COLIBRI_STANDIN_WIRED_LIMIT_MB   As iogpu.wired_limit_mb: three quarters of the memory.
//   COLIBRI_STANDIN_UNWIRE_SECONDS   How long a residency set lasts after it was asked for: 1.
//   COLIBRI_STANDIN_STEP_SECONDS     The GPU's time for a thread's step to its next stop: 1e-10.
//   COLIBRI_STANDIN_KILL_SECONDS     When the watchdog ends a command buffer: 0.5.
//   COLIBRI_STANDIN_FAIL_AFTER       The number of the command buffer that fails.
//   COLIBRI_STANDIN_BROKEN_KERNEL    A kernel that does nothing.
//   COLIBRI_STANDIN_HOLLOW           1: no kernel runs, and large buffers share their pages. This
//                                    lets a model be larger than this machine, with no results.
//   COLIBRI_STANDIN_NO_DEVICE        1: there is no GPU.
//   MTL_SHADER_VALIDATION            1: a kernel takes twice its threadgroup memory.
#pragma once

#include <cstdint>

namespace standin {

double setting(const char* variable, double otherwise = 0);

// Zero unless it is given.
std::uint64_t played_memory_bytes();

std::uint64_t working_set_bytes();

}  // namespace standin
