// Vulkan's functions. The loader is opened at run time, so the module imports without one.
#pragma once

#include <string>
#include <vector>

#include "vulkan_core.h"  // from cmake/make_vulkan_header.py

// clang-format off
#define COLIBRI_VULKAN_FUNCTIONS(F) \
  F(EnumeratePhysicalDevices) F(EnumerateDeviceExtensionProperties) \
  F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceFeatures2) \
  F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceMemoryProperties2) \
  F(GetPhysicalDeviceQueueFamilyProperties) F(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) \
  F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue) F(QueueSubmit) \
  F(AllocateMemory) F(FreeMemory) F(MapMemory) F(GetMemoryHostPointerPropertiesEXT) \
  F(CreateBuffer) F(DestroyBuffer) F(GetBufferMemoryRequirements) F(BindBufferMemory) \
  F(GetBufferDeviceAddress) \
  F(CreateSemaphore) F(DestroySemaphore) F(GetSemaphoreCounterValue) F(WaitSemaphores) \
  F(CreateQueryPool) F(DestroyQueryPool) F(ResetQueryPool) F(GetQueryPoolResults) \
  F(CreateShaderModule) F(DestroyShaderModule) F(CreateComputePipelines) F(DestroyPipeline) \
  F(CreatePipelineLayout) F(DestroyPipelineLayout) \
  F(CreatePipelineCache) F(DestroyPipelineCache) F(GetPipelineCacheData) F(MergePipelineCaches) \
  F(CreateDescriptorSetLayout) F(DestroyDescriptorSetLayout) F(CreateDescriptorPool) \
  F(DestroyDescriptorPool) F(AllocateDescriptorSets) F(UpdateDescriptorSets) \
  F(CreateCommandPool) F(DestroyCommandPool) F(AllocateCommandBuffers) \
  F(BeginCommandBuffer) F(EndCommandBuffer) F(CmdPipelineBarrier) F(CmdWriteTimestamp) \
  F(CmdCopyBuffer) F(CmdUpdateBuffer) F(CmdFillBuffer) \
  F(CmdBindPipeline) F(CmdBindDescriptorSets) F(CmdPushConstants) F(CmdDispatchBase)
// clang-format on

namespace colibri::gpu::vulkan {

struct Functions {
#define COLIBRI_DECLARE(name) PFN_vk##name name;
  COLIBRI_VULKAN_FUNCTIONS(COLIBRI_DECLARE)
#undef COLIBRI_DECLARE
};

// Filled by `instance`. A function of an extension may stay null.
inline Functions vk{};

// Made once, and never destroyed. Throws DeviceError saying why Vulkan cannot start.
VkInstance instance();

// Such as "Vulkan could not submit work: the device was lost".
std::string failure_message(VkResult result, const char* action);

// Calls a function that first counts its results and then gives them.
template <typename Item, typename Function, typename... Arguments>
std::vector<Item> enumerate(const Item& blank, Function function, Arguments... arguments) {
  std::uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<Item> items(count, blank);
  function(arguments..., &count, items.data());
  items.resize(count);
  return items;
}

// Adds `link` to the structures that extend `head`.
template <typename Head, typename Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

}  // namespace colibri::gpu::vulkan
