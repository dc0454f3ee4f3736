#include "gpu/vulkan/context.h"

#include "core/errors.h"

namespace colibri::gpu::vulkan {

Context::Context(const Adapter& gpu) : gpu(gpu), last_queue_(std::min(gpu.copy_queues, 2u)) {
  const float priorities[] = {0.5f, 0.5f};
  std::vector<VkDeviceQueueCreateInfo> families;
  const auto ask_for = [&](std::uint32_t family, std::uint32_t count) {
    families.push_back({.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                        .queueFamilyIndex = family,
                        .queueCount = count,
                        .pQueuePriorities = priorities});
  };
  ask_for(gpu.compute_family, 1);
  if (gpu.copy_family) {
    ask_for(*gpu.copy_family, last_queue_);
  }
  Features features = gpu.features;
  const VkDeviceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = features.linked(),
      .queueCreateInfoCount = static_cast<std::uint32_t>(families.size()),
      .pQueueCreateInfos = families.data(),
      .enabledExtensionCount = static_cast<std::uint32_t>(gpu.extensions.size()),
      .ppEnabledExtensionNames = gpu.extensions.data()};
  check(vk.CreateDevice(gpu.handle, &info, nullptr, &device), "open the GPU");
  Queue* queue = queues_.data();
  for (const VkDeviceQueueCreateInfo& family : families) {
    for (std::uint32_t index = 0; index < family.queueCount; ++index, ++queue) {
      queue->family = family.queueFamilyIndex;
      vk.GetDeviceQueue(device, queue->family, index, &queue->handle);
    }
  }
}

Context::~Context() {
  vk.DestroyDevice(device, nullptr);
}

void Context::check(VkResult result, const char* action) {
  if (result == VK_SUCCESS) {
    return;
  }
  const std::lock_guard lock(failure_mutex_);
  if (!failed_) {
    failure_ = failure_message(result, action);
    failed_ = true;
  }
  throw DeviceError(failure_);
}

void Context::throw_if_failed() {
  if (failed_) {
    throw DeviceError(failure_);
  }
}

}  // namespace colibri::gpu::vulkan
