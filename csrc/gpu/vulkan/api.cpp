#include "gpu/vulkan/api.h"

#include <dlfcn.h>
#include <unistd.h>

#include "core/errors.h"

namespace colibri::gpu::vulkan {
namespace {

VkInstance make_instance() {
  void* loader = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void* entry = loader ? dlsym(loader, "vkGetInstanceProcAddr") : nullptr;
  if (entry == nullptr) {
    throw DeviceError("Vulkan cannot start: its loader, libvulkan.so.1, is not installed");
  }
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pApplicationName = "colibri",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  VkInstance made = nullptr;
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  if (const VkResult result = create(&info, nullptr, &made); result != VK_SUCCESS) {
    throw DeviceError(failure_message(result, "start"));
  }
#define COLIBRI_FIND(name) vk.name = reinterpret_cast<PFN_vk##name>(find(made, "vk" #name));
  COLIBRI_VULKAN_FUNCTIONS(COLIBRI_FIND)
#undef COLIBRI_FIND
  if (vk.WaitSemaphores == nullptr) {
    throw DeviceError("Vulkan cannot start: its loader, libvulkan.so.1, is older than version 1.2");
  }
  return made;
}

std::string meaning_of(VkResult result) {
  switch (result) {
    case VK_ERROR_DEVICE_LOST:
      return "the device was lost";
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      return "the GPU is out of memory";
    case VK_ERROR_INCOMPATIBLE_DRIVER:
      return "no driver for it is installed";
    case VK_ERROR_INITIALIZATION_FAILED:
      return "the driver failed to initialize";
    default:
      return concat("the driver gave error ", static_cast<int>(result));
  }
}

}  // namespace

VkInstance instance() {
  static const VkInstance made = make_instance();
  static const pid_t owner = getpid();
  if (getpid() != owner) {  // a driver's threads and locks do not survive a fork
    throw DeviceError("Vulkan cannot start in a process that was forked after its parent used it");
  }
  return made;
}

std::string failure_message(VkResult result, const char* action) {
  return concat("Vulkan could not ", action, ": ", meaning_of(result));
}

}  // namespace colibri::gpu::vulkan
