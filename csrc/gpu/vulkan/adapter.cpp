#include "gpu/vulkan/adapter.h"

#include <algorithm>
#include <set>

#include "core/errors.h"

namespace colibri::gpu::vulkan {
namespace {

// For a driver that does not count them: a modest card, and a laptop's GPU.
constexpr Index kUsualCardCores = 32;
constexpr Index kUsualIntegratedCores = 8;

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr VkMemoryPropertyFlags kMappable =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

using Extensions = std::set<std::string>;

// The memory types that have the `needed` flags, by falling `merit` of their flags.
template <typename Merit>
std::vector<std::uint32_t> types_with(const VkPhysicalDeviceMemoryProperties& memory,
                                      VkMemoryPropertyFlags needed, const Merit& merit) {
  std::vector<std::uint32_t> types;
  for (std::uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
    const VkMemoryPropertyFlags flags = memory.memoryTypes[type].propertyFlags;
    const bool is_ordinary = (flags & ~(kLocal | kCached | kMappable)) == 0;
    if (is_ordinary && (flags & needed) == needed) {
      types.push_back(type);
    }
  }
  std::ranges::stable_sort(types, std::greater{}, [&](std::uint32_t type) {
    return merit(memory.memoryTypes[type].propertyFlags);
  });
  return types;
}

void choose_memory(Adapter& gpu) {
  vk.GetPhysicalDeviceMemoryProperties(gpu.handle, &gpu.memory);
  const VkPhysicalDeviceMemoryProperties& memory = gpu.memory;
  gpu.unified = gpu.kind() == "integrated" || gpu.kind() == "software";
  gpu.staging_types = types_with(memory, kMappable, [](VkMemoryPropertyFlags flags) {
    return std::pair{(flags & kCached) != 0, (flags & kLocal) == 0};
  });
  if (gpu.unified) {
    // Every heap counts, since the local one may be a small carve-out, or most of the memory.
    gpu.buffer_types = types_with(memory, kMappable, [](VkMemoryPropertyFlags flags) {
      return std::pair{(flags & kCached) != 0, (flags & kLocal) != 0};
    });
    return;
  }
  gpu.buffer_types =
      types_with(memory, kLocal, [](VkMemoryPropertyFlags flags) { return flags == kLocal; });
  // A second local heap is only the small window that the host can see.
  const auto heap_size = [&](std::uint32_t type) {
    return memory.memoryHeaps[memory.memoryTypes[type].heapIndex].size;
  };
  VkDeviceSize largest = 0;
  for (const std::uint32_t type : gpu.buffer_types) {
    largest = std::max(largest, heap_size(type));
  }
  std::erase_if(gpu.buffer_types, [&](std::uint32_t type) { return heap_size(type) < largest; });
}

// Returns whether any queue computes. One without graphics leaves the desktop its own.
bool choose_queues(Adapter& gpu) {
  const auto families =
      enumerate(VkQueueFamilyProperties{}, vk.GetPhysicalDeviceQueueFamilyProperties, gpu.handle);
  std::optional<std::uint32_t> compute;
  for (std::uint32_t family = 0; family < families.size(); ++family) {
    const VkQueueFlags flags = families[family].queueFlags & ~VK_QUEUE_SPARSE_BINDING_BIT;
    if ((flags & VK_QUEUE_COMPUTE_BIT) && (!compute || !(flags & VK_QUEUE_GRAPHICS_BIT))) {
      compute = gpu.compute_family = family;
      gpu.timestamp_bits = families[family].timestampValidBits;
    } else if (flags == VK_QUEUE_TRANSFER_BIT && !gpu.unified && !gpu.copy_family) {
      gpu.copy_family = family;
      gpu.copy_queues = families[family].queueCount;
    }
  }
  return compute.has_value();
}

// Turns the extension on, if it is offered.
bool take_extension(Adapter& gpu, const Extensions& offered, const char* name) {
  if (offered.contains(name)) {
    gpu.extensions.push_back(name);
  }
  return offered.contains(name);
}

// Fills one of the structures that extend the device's properties.
template <typename Properties>
Properties properties_of(const Adapter& gpu, VkStructureType type) {
  Properties wanted{type};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &wanted};
  vk.GetPhysicalDeviceProperties2(gpu.handle, &all);
  return wanted;
}

Index count_cores(const Adapter& gpu, const Extensions& offered) {
  if (offered.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
               gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV)
        .shaderSMCount;
  }
  if (offered.contains(VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME)) {
    const auto amd = properties_of<VkPhysicalDeviceShaderCorePropertiesAMD>(
        gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_AMD);
    return amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray;
  }
  return gpu.unified ? kUsualIntegratedCores : kUsualCardCores;
}

void choose_subgroups(Adapter& gpu, const VkPhysicalDeviceVulkan13Properties& sizes) {
  gpu.chooses_subgroup = (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
                         sizes.minSubgroupSize <= kLanes && kLanes <= sizes.maxSubgroupSize &&
                         sizes.maxComputeWorkgroupSubgroups >= kMostThreads / kLanes;
  gpu.least_subgroup = gpu.chooses_subgroup ? kLanes : sizes.minSubgroupSize;
  gpu.most_subgroup = gpu.chooses_subgroup ? kLanes : sizes.maxSubgroupSize;
}

bool has_our_matrices(const Adapter& gpu) {
  if (!gpu.features.matrices.cooperativeMatrix || gpu.least_subgroup != kLanes ||
      gpu.most_subgroup != kLanes ||
      vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR == nullptr) {
    return false;
  }
  const auto shapes = enumerate(
      VkCooperativeMatrixPropertiesKHR{VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR},
      vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR, gpu.handle);
  return std::ranges::any_of(shapes, [](const VkCooperativeMatrixPropertiesKHR& shape) {
    return shape.MSize == 16 && shape.NSize == 16 && shape.KSize == 16 &&
           shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape.BType == shape.AType &&
           shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shape.ResultType == shape.CType &&
           !shape.saturatingAccumulation && shape.scope == VK_SCOPE_SUBGROUP_KHR;
  });
}

void choose_features(Adapter& gpu, const Extensions& offered) {
  Features& features = gpu.features;
  features.has_matrices = offered.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  vk.GetPhysicalDeviceFeatures2(gpu.handle, features.linked());
  features = features.used();
  gpu.has_matrices = features.has_matrices =
      has_our_matrices(gpu) &&
      take_extension(gpu, offered, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
}

void find_memory_limits(Adapter& gpu, const Extensions& offered, VkDeviceSize largest) {
  VkDeviceSize largest_heap = 0;
  for (const std::uint32_t heap : gpu.buffer_heaps()) {
    largest_heap = std::max(largest_heap, gpu.memory.memoryHeaps[heap].size);
  }
  gpu.largest_allocation = std::min(largest, largest_heap);
  gpu.has_budget = take_extension(gpu, offered, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  if (!gpu.unified && take_extension(gpu, offered, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) {
    gpu.import_alignment =
        properties_of<VkPhysicalDeviceExternalMemoryHostPropertiesEXT>(
            gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT)
            .minImportedHostPointerAlignment;
  }
}

// Returns the names of what the device lacks.
std::vector<std::string> examine(Adapter& gpu) {
  choose_memory(gpu);
  if (gpu.properties.apiVersion < VK_API_VERSION_1_3) {
    return {"Vulkan 1.3"};
  }
  Extensions offered;
  for (const auto& extension : enumerate(
           VkExtensionProperties{}, vk.EnumerateDeviceExtensionProperties, gpu.handle, nullptr)) {
    offered.insert(extension.extensionName);
  }
  const auto v11 = properties_of<VkPhysicalDeviceVulkan11Properties>(
      gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  const auto v12 = properties_of<VkPhysicalDeviceVulkan12Properties>(
      gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  const auto v13 = properties_of<VkPhysicalDeviceVulkan13Properties>(
      gpu, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  gpu.driver = concat(v12.driverName, " ", v12.driverInfo);
  gpu.float_modes = offered_float_modes(v12);
  gpu.cores = count_cores(gpu, offered);
  choose_subgroups(gpu, v13);
  choose_features(gpu, offered);
  find_memory_limits(gpu, offered, std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize));

  std::vector<std::string> lacking = gpu.features.lacking();
  const auto need = [&](bool is_there, const char* name) {
    if (!is_there) {
      lacking.emplace_back(name);
    }
  };
  need(choose_queues(gpu), "a compute queue");
  need((v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) &&
           (v11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT),
       "subgroup shuffles");
  need(std::min(gpu.limits().maxComputeWorkGroupInvocations,
                gpu.limits().maxComputeWorkGroupSize[0]) >= kMostThreads,
       "workgroups of 256 threads");
  return lacking;
}

}  // namespace

Adapter::Adapter(VkPhysicalDevice handle) : handle(handle) {
  vk.GetPhysicalDeviceProperties(handle, &properties);
  for (const std::string& name : examine(*this)) {
    unfit += (unfit.empty() ? "it lacks " : ", ") + name;
  }
}

std::string Adapter::kind() const {
  switch (properties.deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU:
      return "discrete";
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
      return "integrated";
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU:
      return "virtual";
    case VK_PHYSICAL_DEVICE_TYPE_CPU:
      return "software";
    default:
      return "other";
  }
}

std::vector<std::uint32_t> Adapter::buffer_heaps() const {
  std::set<std::uint32_t> heaps;
  for (const std::uint32_t type : buffer_types) {
    heaps.insert(memory.memoryTypes[type].heapIndex);
  }
  return {heaps.begin(), heaps.end()};
}

Index Adapter::buffer_bytes() const {
  Index total = 0;
  for (const std::uint32_t heap : buffer_heaps()) {
    total += memory.memoryHeaps[heap].size;
  }
  return total;
}

const std::vector<Adapter>& adapters() {
  const VkInstance opened = instance();
  // Never destroyed, since a buffer may be dropped while the process exits.
  static const auto* const found = [&] {
    const auto handles = enumerate(VkPhysicalDevice{}, vk.EnumeratePhysicalDevices, opened);
    return new std::vector<Adapter>(handles.begin(), handles.end());
  }();
  return *found;
}

}  // namespace colibri::gpu::vulkan
