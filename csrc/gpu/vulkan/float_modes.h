// Asks a driver for the CPU's floating point, as far as it offers a choice.
#pragma once

#include <span>

#include "gpu/vulkan/api.h"

namespace colibri::gpu::vulkan {

// One of SPIR-V's execution modes, for the floats of one width.
struct FloatMode {
  const char* name;
  std::uint32_t mode;
  std::uint32_t capability;
  std::uint32_t bits;
};

std::vector<FloatMode> offered_float_modes(const VkPhysicalDeviceVulkan12Properties& offer);

// The module has one entry point, and none of these modes yet.
std::vector<std::uint32_t> with_float_modes(std::span<const std::uint32_t> module,
                                            std::span<const FloatMode> modes);

}  // namespace colibri::gpu::vulkan
