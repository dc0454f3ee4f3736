// The features of a device: first those that it offers, and then those that we turn on.
#pragma once

#include "gpu/vulkan/api.h"

namespace colibri::gpu::vulkan {

struct Features {
  bool has_matrices = false;  // the driver knows the last of these structures

  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};

  // Links the structures, which must not move while the result is in use.
  VkPhysicalDeviceFeatures2* linked();

  // The names of those that the kernels need and these lack.
  std::vector<std::string> lacking() const;

  // Those that we have a use for. Others, such as robust access, would cost speed.
  Features used() const;
};

}  // namespace colibri::gpu::vulkan
