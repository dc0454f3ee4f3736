// What a physical device offers, and what we choose from that. Nothing here starts it.
#pragma once

#include <optional>

#include "core/formats.h"
#include "gpu/vulkan/features.h"
#include "gpu/vulkan/float_modes.h"

namespace colibri::gpu::vulkan {

inline constexpr std::uint32_t kLanes = 32;         // of a simdgroup in metal/
inline constexpr std::uint32_t kMostThreads = 256;  // of a threadgroup

struct Adapter {
  explicit Adapter(VkPhysicalDevice handle);

  const VkPhysicalDeviceLimits& limits() const { return properties.limits; }
  std::string kind() const;  // as in VulkanDevice

  // The heaps behind `buffer_types`, and their size together.
  std::vector<std::uint32_t> buffer_heaps() const;
  Index buffer_bytes() const;

  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties{};
  std::string unfit;  // if there is a reason, what follows may be unset
  std::string driver;
  Features features;                    // to turn on
  std::vector<const char*> extensions;  // to turn on
  std::vector<FloatMode> float_modes;
  Index cores = 0;

  std::uint32_t least_subgroup = 0;  // that a pipeline may get
  std::uint32_t most_subgroup = 0;
  bool chooses_subgroup = false;  // a pipeline can ask for kLanes
  bool has_matrices = false;      // of the one shape and type that the kernels use

  std::uint32_t compute_family = 0;
  std::uint32_t timestamp_bits = 0;
  std::optional<std::uint32_t> copy_family;  // of a card's copy engines
  std::uint32_t copy_queues = 0;

  VkPhysicalDeviceMemoryProperties memory{};
  bool unified = false;  // buffers are in the host's memory, and mapped
  // Memory types, the best first.
  std::vector<std::uint32_t> buffer_types;
  std::vector<std::uint32_t> staging_types;
  Index largest_allocation = 0;
  bool has_budget = false;
  Index import_alignment = 0;  // 0 if it cannot copy from memory that we allocated
};

// Throws DeviceError if Vulkan cannot start.
const std::vector<Adapter>& adapters();

}  // namespace colibri::gpu::vulkan
