#include "gpu/vulkan/slab.h"

namespace colibri::gpu::vulkan {

std::unique_ptr<Slab> Slab::allocate(const std::shared_ptr<Context>& context, Index size,
                                     std::span<const std::uint32_t> types, bool mapped) {
  constexpr VkBufferUsageFlags kUsage =
      VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
      VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
      VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkMemoryAllocateFlagsInfo addressed{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                            .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  std::unique_ptr<Slab> slab(new Slab(context));
  if (!slab->make_buffer(size, kUsage, nullptr) || !slab->bind_memory(types, &addressed)) {
    return nullptr;
  }
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = slab->buffer_.get()};
  slab->address = vk.GetBufferDeviceAddress(context->device, &info);
  void* mapping = nullptr;
  if (mapped && vk.MapMemory(context->device, slab->memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapping) !=
                    VK_SUCCESS) {
    return nullptr;
  }
  slab->host = static_cast<std::uint8_t*>(mapping);
  return slab;
}

std::unique_ptr<Slab> Slab::import(const std::shared_ptr<Context>& context, void* memory,
                                   Index size) {
  constexpr auto kKind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
  const Adapter& gpu = context->gpu;
  const auto is_aligned = [&](std::uintptr_t value) { return value % gpu.import_alignment == 0; };
  if (gpu.import_alignment == 0 || !is_aligned(reinterpret_cast<std::uintptr_t>(memory)) ||
      !is_aligned(size) || size > gpu.largest_allocation) {
    return nullptr;
  }
  VkMemoryHostPointerPropertiesEXT suited{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kKind};
  std::unique_ptr<Slab> slab(new Slab(context));
  if (vk.GetMemoryHostPointerPropertiesEXT(context->device, kKind, memory, &suited) != VK_SUCCESS ||
      !slab->make_buffer(size, VK_BUFFER_USAGE_TRANSFER_SRC_BIT, &external) ||
      static_cast<Index>(slab->needs_.size) != size) {
    return nullptr;
  }
  slab->needs_.memoryTypeBits &= suited.memoryTypeBits;
  const VkImportMemoryHostPointerInfoEXT imported{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kKind,
      .pHostPointer = memory};
  return slab->bind_memory(gpu.staging_types, &imported) ? std::move(slab) : nullptr;
}

Slab::~Slab() {
  if (memory_) {
    context_->allocated_bytes[heap_] -= needs_.size;
  }
}

bool Slab::make_buffer(Index size, VkBufferUsageFlags usage, const void* extension) {
  const Adapter& gpu = context_->gpu;
  const std::uint32_t families[] = {gpu.compute_family, gpu.copy_family.value_or(0)};
  const VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .pNext = extension,
      .size = static_cast<VkDeviceSize>(size),
      .usage = usage,
      .sharingMode = gpu.copy_family ? VK_SHARING_MODE_CONCURRENT : VK_SHARING_MODE_EXCLUSIVE,
      .queueFamilyIndexCount = gpu.copy_family ? 2u : 1u,
      .pQueueFamilyIndices = families};
  VkBuffer buffer = nullptr;
  if (vk.CreateBuffer(context_->device, &info, nullptr, &buffer) != VK_SUCCESS) {
    return false;
  }
  buffer_ = context_->own(buffer, vk.DestroyBuffer);
  vk.GetBufferMemoryRequirements(context_->device, buffer, &needs_);
  return true;
}

bool Slab::bind_memory(std::span<const std::uint32_t> types, const void* extension) {
  for (const std::uint32_t type : types) {
    const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, extension, needs_.size,
                                    type};
    VkDeviceMemory memory = nullptr;
    if ((needs_.memoryTypeBits >> type & 1) == 0 ||
        vk.AllocateMemory(context_->device, &info, nullptr, &memory) != VK_SUCCESS) {
      continue;
    }
    memory_ = context_->own(memory, vk.FreeMemory);
    const VkMemoryType& chosen = context_->gpu.memory.memoryTypes[type];
    is_cached = chosen.propertyFlags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    heap_ = chosen.heapIndex;
    context_->allocated_bytes[heap_] += needs_.size;
    return vk.BindBufferMemory(context_->device, buffer_.get(), memory, 0) == VK_SUCCESS;
  }
  return false;
}

}  // namespace colibri::gpu::vulkan
