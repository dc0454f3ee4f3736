#include "gpu/vulkan/features.h"

// clang-format off
#define COLIBRI_NEEDED_FEATURES(F) \
  F(core.features, shaderInt16) F(core.features, shaderInt64) \
  F(v11, storageBuffer16BitAccess) F(v11, uniformAndStorageBuffer16BitAccess) \
  F(v12, storageBuffer8BitAccess) F(v12, uniformAndStorageBuffer8BitAccess) \
  F(v12, shaderInt8) F(v12, shaderFloat16) F(v12, shaderSubgroupExtendedTypes) \
  F(v12, bufferDeviceAddress) F(v12, scalarBlockLayout) F(v12, uniformBufferStandardLayout) \
  F(v12, timelineSemaphore) F(v12, hostQueryReset) \
  F(v12, vulkanMemoryModel) F(v12, vulkanMemoryModelDeviceScope) \
  F(v13, maintenance4) F(v13, subgroupSizeControl) F(v13, computeFullSubgroups)
#define COLIBRI_OPTIONAL_FEATURES(F) \
  F(core.features, shaderFloat64) F(v11, variablePointers) F(v11, variablePointersStorageBuffer) \
  F(matrices, cooperativeMatrix)
// clang-format on

namespace colibri::gpu::vulkan {

VkPhysicalDeviceFeatures2* Features::linked() {
  core.pNext = nullptr;
  chain(core, v11);
  chain(core, v12);
  chain(core, v13);
  if (has_matrices) {
    chain(core, matrices);
  }
  return &core;
}

std::vector<std::string> Features::lacking() const {
  std::vector<std::string> names;
#define COLIBRI_NAME_IF_LACKING(group, name) \
  if (!group.name) {                         \
    names.emplace_back(#name);               \
  }
  COLIBRI_NEEDED_FEATURES(COLIBRI_NAME_IF_LACKING)
#undef COLIBRI_NAME_IF_LACKING
  return names;
}

Features Features::used() const {
  Features used{has_matrices};
#define COLIBRI_COPY(group, name) used.group.name = group.name;
  COLIBRI_NEEDED_FEATURES(COLIBRI_COPY)
  COLIBRI_OPTIONAL_FEATURES(COLIBRI_COPY)
#undef COLIBRI_COPY
  return used;
}

}  // namespace colibri::gpu::vulkan
