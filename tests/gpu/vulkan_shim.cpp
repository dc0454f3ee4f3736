// Stands in for libvulkan.so.1, and makes lavapipe play other GPUs. vulkan_shim.py has the
// settings.
//
// As a card or an integrated GPU it fills new memory with rubbish, and runs work only once
// something waits for it. A missing wait or semaphore thus gives wrong values every time.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "vulkan_core.h"

namespace {

#define REAL(name) reinterpret_cast<PFN_vk##name>(find_real(instance, "vk" #name))
#define EXPECT(condition) ((condition) || (std::puts("Shim Error: " #condition), std::exit(3), 0))

const auto find_real = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
    dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr"));
VkInstance instance;
std::recursive_mutex mutex;
std::map<std::string, long> counts;

long setting(const std::string& name, long otherwise = 0) {
  const char* text = std::getenv(("VULKAN_SHIM_" + name).c_str());
  return text ? std::atol(text) : otherwise;
}

const bool is_card = setting("CARD");
const bool plays = is_card || setting("INTEGRATED");

template <typename Wanted, typename Head>
Wanted* in_chain(Head* head, VkStructureType type) {
  auto* link = static_cast<VkBaseOutStructure*>(const_cast<void*>(head->pNext));
  while (link != nullptr && link->sType != type) {
    link = link->pNext;
  }
  return reinterpret_cast<Wanted*>(link);
}

template <typename Item>
VkResult give(const std::vector<Item>& items, uint32_t* count, Item* out) {
  *count = items.size();
  std::copy_n(items.begin(), out ? items.size() : 0, out);
  return VK_SUCCESS;
}

// What the device says of itself.

VkResult EnumeratePhysicalDevices(VkInstance, uint32_t* count, VkPhysicalDevice* out) {
  uint32_t found = 16;
  std::vector<VkPhysicalDevice> all(found);
  REAL(EnumeratePhysicalDevices)(instance, &found, all.data());
  all.resize(found);
  std::erase_if(all, [](VkPhysicalDevice gpu) {
    VkPhysicalDeviceProperties properties;
    REAL(GetPhysicalDeviceProperties)(gpu, &properties);
    return properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
  });
  return give(all, count, out);
}

void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties* out) {
  REAL(GetPhysicalDeviceProperties)(gpu, out);
  if (plays) {
    out->deviceType =
        is_card ? VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU : VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    out->limits.maxMemoryAllocationCount = 4096;
    out->limits.minUniformBufferOffsetAlignment = 256;
  }
  out->limits.maxComputeWorkGroupCount[0] = setting("MOST_GROUPS", 65535);
  out->limits.maxPushConstantsSize = setting("MOST_PUSHED", out->limits.maxPushConstantsSize);
  out->limits.timestampPeriod *= setting("SLOWNESS", 1);
}

void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2* out) {
  REAL(GetPhysicalDeviceProperties2)(gpu, out);
  auto* floats = in_chain<VkPhysicalDeviceVulkan12Properties>(
      out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  if (const long independence = setting("DENORMALS", -1); floats && independence >= 0) {
    floats->denormBehaviorIndependence = VkShaderFloatControlsIndependence(independence);
    floats->shaderDenormFlushToZeroFloat32 = floats->shaderDenormPreserveFloat16 = true;
  }
}

void GetPhysicalDeviceFeatures2(VkPhysicalDevice gpu, VkPhysicalDeviceFeatures2* out) {
  REAL(GetPhysicalDeviceFeatures2)(gpu, out);
  if (setting("UNFIT")) {
    out->features.shaderInt64 = false;
    in_chain<VkPhysicalDeviceVulkan12Features>(
        out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES)
        ->shaderFloat16 = false;
  }
}

bool is_budget(const char* name) {
  return std::strcmp(name, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME) == 0;
}

// Only the card has a budget.
VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice gpu, const char*, uint32_t* count,
                                            VkExtensionProperties* out) {
  uint32_t found = 1024;
  std::vector<VkExtensionProperties> all(found);
  REAL(EnumerateDeviceExtensionProperties)(gpu, nullptr, &found, all.data());
  all.resize(found);
  std::erase_if(all, [](const auto& each) { return is_budget(each.extensionName); });
  if (is_card) {
    all.push_back({VK_EXT_MEMORY_BUDGET_EXTENSION_NAME, 1});
  }
  return give(all, count, out);
}

// Memory. Each of our types is lavapipe's only one.

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr VkMemoryPropertyFlags kSeen =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
const VkDeviceSize heap_bytes = setting("HEAP_MIB", 1024) << 20;
const VkPhysicalDeviceMemoryProperties card_memory{
    5,
    {{0, 1}, {kLocal, 0}, {kSeen, 1}, {kSeen | kCached, 1}, {kLocal | kSeen, 2}},
    3,
    {{heap_bytes, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
     {1 << 30},
     {16 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
const VkPhysicalDeviceMemoryProperties integrated_memory{
    4,
    {{kLocal, 0}, {kSeen, 1}, {kLocal | kSeen, 0}, {kSeen | kCached, 1}},
    2,
    {{heap_bytes / 2, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {heap_bytes}}};
const VkPhysicalDeviceMemoryProperties& memory = is_card ? card_memory : integrated_memory;
std::map<VkDeviceMemory, std::pair<VkMemoryType, VkDeviceSize>> allocations;

void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties* out) {
  *out = memory;
}

// Other programs hold a quarter of each heap.
void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties2* out) {
  const std::lock_guard lock(mutex);
  auto* budget = in_chain<VkPhysicalDeviceMemoryBudgetPropertiesEXT>(
      out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
  for (uint32_t heap = 0; heap < memory.memoryHeapCount; ++heap) {
    budget->heapBudget[heap] = memory.memoryHeaps[heap].size / 4 * 3;
    budget->heapUsage[heap] = 0;
  }
  for (const auto& [_, each] : allocations) {
    budget->heapUsage[each.first.heapIndex] += each.second;
  }
}

VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo* info, const VkAllocationCallbacks*,
                      VkBuffer* out) {
  EXPECT(!is_card ||
         (info->sharingMode == VK_SHARING_MODE_CONCURRENT && info->queueFamilyIndexCount == 2));
  VkBufferCreateInfo real = *info;
  real.sharingMode = VK_SHARING_MODE_EXCLUSIVE;
  return REAL(CreateBuffer)(device, &real, nullptr, out);
}

void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* out) {
  REAL(GetBufferMemoryRequirements)(device, buffer, out);
  out->memoryTypeBits = (1 << memory.memoryTypeCount) - 1;
}

VkResult GetMemoryHostPointerPropertiesEXT(VkDevice, VkExternalMemoryHandleTypeFlagBits,
                                           const void*, VkMemoryHostPointerPropertiesEXT* out) {
  out->memoryTypeBits = 1 << 3;
  return VK_SUCCESS;
}

VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                        const VkAllocationCallbacks*, VkDeviceMemory* out) {
  const std::lock_guard lock(mutex);
  const bool imports = in_chain<void>(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT);
  if (imports && setting("REFUSES_PINNING")) {
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  }
  EXPECT(!imports || info->memoryTypeIndex == 3);
  VkMemoryAllocateInfo real = *info;
  real.memoryTypeIndex = 0;
  EXPECT(REAL(AllocateMemory)(device, &real, nullptr, out) == VK_SUCCESS);
  if (void* bytes = nullptr; !imports) {
    REAL(MapMemory)(device, *out, 0, VK_WHOLE_SIZE, 0, &bytes);
    std::memset(bytes, 0xab, info->allocationSize);
    REAL(UnmapMemory)(device, *out);
  }
  allocations[*out] = {memory.memoryTypes[info->memoryTypeIndex], info->allocationSize};
  counts["allocations"] = allocations.size();
  return VK_SUCCESS;
}

void FreeMemory(VkDevice device, VkDeviceMemory freed, const VkAllocationCallbacks*) {
  const std::lock_guard lock(mutex);
  allocations.erase(freed);
  counts["allocations"] = allocations.size();
  REAL(FreeMemory)(device, freed, nullptr);
}

VkResult MapMemory(VkDevice device, VkDeviceMemory mapped, VkDeviceSize offset, VkDeviceSize size,
                   VkMemoryMapFlags flags, void** out) {
  const std::lock_guard lock(mutex);
  EXPECT(allocations.at(mapped).first.propertyFlags & kSeen);
  return REAL(MapMemory)(device, mapped, offset, size, flags, out);
}

// Queues. The card has two more for copies, and all end in lavapipe's only one.

struct Submission {
  std::vector<VkCommandBuffer> commands;
  std::vector<std::pair<VkSemaphore, uint64_t>> awaited;
  VkSemaphore signalled;
  uint64_t value;
};

struct Queue {
  VkQueue real;
  uint32_t family;
  std::deque<Submission> held;
};

std::deque<Queue> queues;

void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice, uint32_t* count,
                                            VkQueueFamilyProperties* out) {
  std::vector<VkQueueFamilyProperties> families{
      {VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT, 1, 64}};
  if (is_card) {
    families.push_back({VK_QUEUE_TRANSFER_BIT | VK_QUEUE_SPARSE_BINDING_BIT, 2, 0});
  }
  give(families, count, out);
}

VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo* info,
                      const VkAllocationCallbacks*, VkDevice* out) {
  std::vector<const char*> names(info->ppEnabledExtensionNames,
                                 info->ppEnabledExtensionNames + info->enabledExtensionCount);
  std::erase_if(names, is_budget);
  VkDeviceCreateInfo real = *info;
  real.queueCreateInfoCount = 1;
  real.enabledExtensionCount = names.size();
  real.ppEnabledExtensionNames = names.data();
  return REAL(CreateDevice)(gpu, &real, nullptr, out);
}

void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t, VkQueue* out) {
  const std::lock_guard lock(mutex);
  Queue& queue = queues.emplace_back(Queue{nullptr, family});
  REAL(GetDeviceQueue)(device, 0, 0, &queue.real);
  *out = reinterpret_cast<VkQueue>(&queue);
}

VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo* info,
                           const VkAllocationCallbacks*, VkCommandPool* out) {
  VkCommandPoolCreateInfo real = *info;
  real.queueFamilyIndex = 0;
  return REAL(CreateCommandPool)(device, &real, nullptr, out);
}

// Runs what the semaphore needs to reach that value, and nothing else. Work that another queue
// waits for runs as early as it may.
void run_until(VkSemaphore semaphore, uint64_t value) {
  const std::lock_guard lock(mutex);
  const auto is_needed = [&](const Submission& each) {
    return each.signalled == semaphore && each.value <= value;
  };
  for (Queue& queue : queues) {
    for (const Submission& each : std::deque(queue.held)) {
      for (const auto& [leader, reached] : each.awaited) {
        if (is_needed(each)) {
          run_until(leader, reached);
        }
      }
    }
    while (std::ranges::any_of(queue.held, is_needed)) {
      const Submission next = queue.held.front();
      queue.held.pop_front();
      for (const auto& [leader, reached] : next.awaited) {
        run_until(leader, reached);
      }
      const VkTimelineSemaphoreSubmitInfo count{
          .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
          .signalSemaphoreValueCount = 1,
          .pSignalSemaphoreValues = &next.value};
      const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                              .pNext = &count,
                              .commandBufferCount = uint32_t(next.commands.size()),
                              .pCommandBuffers = next.commands.data(),
                              .signalSemaphoreCount = 1,
                              .pSignalSemaphores = &next.signalled};
      EXPECT(REAL(QueueSubmit)(queue.real, 1, &info, nullptr) == VK_SUCCESS);
    }
  }
}

VkResult QueueSubmit(VkQueue handle, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
  const std::lock_guard lock(mutex);
  if (++counts["submissions"] == setting("LOST_AT")) {
    return VK_ERROR_DEVICE_LOST;
  }
  if (!plays) {
    return REAL(QueueSubmit)(handle, count, info, fence);
  }
  Queue& queue = *reinterpret_cast<Queue*>(handle);
  counts["copy_submissions"] += queue.family;
  const auto& values = *static_cast<const VkTimelineSemaphoreSubmitInfo*>(info->pNext);
  Submission& held = queue.held.emplace_back(
      Submission{{info->pCommandBuffers, info->pCommandBuffers + info->commandBufferCount},
                 {},
                 *info->pSignalSemaphores,
                 *values.pSignalSemaphoreValues});
  for (uint32_t i = 0; i < info->waitSemaphoreCount; ++i) {
    held.awaited.emplace_back(info->pWaitSemaphores[i], values.pWaitSemaphoreValues[i]);
  }
  return VK_SUCCESS;
}

VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  run_until(*info->pSemaphores, *info->pValues);
  return REAL(WaitSemaphores)(device, info, timeout);
}

// It waits for lavapipe's queue, which only one thread may use at a time.
VkResult GetQueryPoolResults(VkDevice device, VkQueryPool pool, uint32_t first, uint32_t count,
                             size_t size, void* out, VkDeviceSize stride,
                             VkQueryResultFlags flags) {
  const std::lock_guard lock(mutex);
  return REAL(GetQueryPoolResults)(device, pool, first, count, size, out, stride, flags);
}

// What is only watched.

void CmdDispatchBase(VkCommandBuffer commands, uint32_t first_x, uint32_t first_y, uint32_t first_z,
                     uint32_t x, uint32_t y, uint32_t z) {
  EXPECT(first_x + x <= setting("MOST_GROUPS", 65535));
  REAL(CmdDispatchBase)(commands, first_x, first_y, first_z, x, y, z);
}

void CmdPushConstants(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages,
                      uint32_t offset, uint32_t size, const void* values) {
  const std::lock_guard lock(mutex);
  ++counts["pushes"];
  REAL(CmdPushConstants)(commands, layout, stages, offset, size, values);
}

VkResult CreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo* info,
                             const VkAllocationCallbacks*, VkPipelineCache* out) {
  const std::lock_guard lock(mutex);
  counts["cache_bytes"] += info->initialDataSize;
  return REAL(CreatePipelineCache)(device, info, nullptr, out);
}

VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* info,
                            const VkAllocationCallbacks*, VkShaderModule* out) {
  const std::lock_guard lock(mutex);
  constexpr uint32_t kModeWithOneNumber = 4 << 16 | 16;
  for (const uint32_t* at = info->pCode + 5; at < info->pCode + info->codeSize / 4;
       at += *at >> 16) {
    if (*at == kModeWithOneNumber) {
      ++counts["mode " + std::to_string(at[2]) + " " + std::to_string(at[3])];
    }
  }
  return REAL(CreateShaderModule)(device, info, nullptr, out);
}

VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                const VkComputePipelineCreateInfo* info,
                                const VkAllocationCallbacks*, VkPipeline* out) {
  const uint32_t threads = *static_cast<const uint32_t*>(info->stage.pSpecializationInfo->pData);
  return threads == setting("REFUSED_THREADS")
             ? VK_ERROR_UNKNOWN
             : REAL(CreateComputePipelines)(device, cache, count, info, nullptr, out);
}

#define OURS(name) {"vk" #name, reinterpret_cast<PFN_vkVoidFunction>(PFN_vk##name{name})}
using Table = std::map<std::string, PFN_vkVoidFunction>;
const Table always{OURS(EnumeratePhysicalDevices),
                   OURS(GetPhysicalDeviceProperties),
                   OURS(GetPhysicalDeviceProperties2),
                   OURS(GetPhysicalDeviceFeatures2),
                   OURS(QueueSubmit),
                   OURS(CmdDispatchBase),
                   OURS(CmdPushConstants),
                   OURS(CreatePipelineCache),
                   OURS(CreateComputePipelines),
                   OURS(CreateShaderModule)};
const Table in_a_role{OURS(EnumerateDeviceExtensionProperties),
                      OURS(GetPhysicalDeviceMemoryProperties),
                      OURS(GetPhysicalDeviceMemoryProperties2),
                      OURS(CreateBuffer),
                      OURS(GetBufferMemoryRequirements),
                      OURS(GetMemoryHostPointerPropertiesEXT),
                      OURS(AllocateMemory),
                      OURS(FreeMemory),
                      OURS(MapMemory),
                      OURS(GetPhysicalDeviceQueueFamilyProperties),
                      OURS(CreateDevice),
                      OURS(GetDeviceQueue),
                      OURS(CreateCommandPool),
                      OURS(WaitSemaphores),
                      OURS(GetQueryPoolResults)};

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance given, const char* name) {
  instance = given;
  return always.contains(name)               ? always.at(name)
         : plays && in_a_role.contains(name) ? in_a_role.at(name)
                                             : find_real(given, name);
}

extern "C" long shim_count(const char* name) {
  const std::lock_guard lock(mutex);
  return counts[name];
}
