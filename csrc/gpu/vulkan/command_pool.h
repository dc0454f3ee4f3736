// Command buffers that one thread records, and that any thread may drop.
#pragma once

#include "gpu/vulkan/context.h"

namespace colibri::gpu::vulkan {

using Commands = std::shared_ptr<std::remove_pointer_t<VkCommandBuffer>>;

class CommandPool : public std::enable_shared_from_this<CommandPool> {
 public:
  CommandPool(std::shared_ptr<Context> context, std::uint32_t family)
      : context_(std::move(context)),
        pool_(context_->make(vk.CreateCommandPool, vk.DestroyCommandPool,
                             {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                              .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                              .queueFamilyIndex = family},
                             "make a command pool")) {}

  Commands begin(VkCommandBufferUsageFlags usage) {
    const Commands commands(take(), [self = shared_from_this()](VkCommandBuffer dropped) {
      const std::lock_guard lock(self->mutex_);
      self->spare_.push_back(dropped);
    });
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                        .flags = usage};
    context_->check(vk.BeginCommandBuffer(commands.get(), &info), "record commands");
    return commands;
  }

  void end(const Commands& commands) {
    context_->check(vk.EndCommandBuffer(commands.get()), "record commands");
  }

 private:
  VkCommandBuffer take() {
    const std::lock_guard lock(mutex_);
    VkCommandBuffer commands = nullptr;
    if (spare_.empty()) {
      const VkCommandBufferAllocateInfo info{
          .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
          .commandPool = pool_.get(),
          .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
          .commandBufferCount = 1};
      context_->check(vk.AllocateCommandBuffers(context_->device, &info, &commands),
                      "make a command buffer");
    } else {
      commands = spare_.back();
      spare_.pop_back();
    }
    return commands;
  }

  std::shared_ptr<Context> context_;
  Owned<VkCommandPool> pool_;
  std::mutex mutex_;
  std::vector<VkCommandBuffer> spare_;
};

// The later commands of the stages `to` wait for the earlier ones of `from`, and see their writes.
inline void barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkAccessFlags writes,
                    VkPipelineStageFlags to, VkAccessFlags uses) {
  const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, writes, uses};
  vk.CmdPipelineBarrier(commands, from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

inline void full_barrier(VkCommandBuffer commands) {
  barrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_ACCESS_MEMORY_WRITE_BIT,
          VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
          VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT);
}

}  // namespace colibri::gpu::vulkan
