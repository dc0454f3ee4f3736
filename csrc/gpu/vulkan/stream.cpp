#include "gpu/vulkan/stream.h"

#include <chrono>
#include <utility>

namespace colibri::gpu::vulkan {
namespace {

// A sleeping thread takes some 0.1 ms to wake, which matters only after a short wait. Where the GPU
// shares the host's cores or its power, spinning would slow it down.
constexpr std::chrono::milliseconds kCardSpin{5};

Owned<VkSemaphore> make_timeline(Context& context) {
  const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  return context.make(vk.CreateSemaphore, vk.DestroySemaphore,
                      {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type}, "make a semaphore");
}

}  // namespace

Stream::Stream(std::shared_ptr<Context> context, Queue& queue)
    : context_(std::move(context)),
      queue_(queue),
      pool_(std::make_shared<CommandPool>(context_, queue.family)),
      timeline_(make_timeline(*context_)) {}

Stream::~Stream() {
  block_until(submitted_);
}

VkCommandBuffer Stream::commands() {
  context_->throw_if_failed();
  if (!is_recording_) {
    next_.commands.push_back(pool_->begin(VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT));
    is_recording_ = true;
  }
  return next_.commands.back().get();
}

void Stream::append(Commands recorded) {
  close_commands();
  next_.commands.push_back(std::move(recorded));
}

void Stream::keep(std::shared_ptr<const void> object) {
  if (!next_.empty()) {
    next_.kept.push_back(std::move(object));
  } else if (!unfinished_.empty()) {
    unfinished_.back().kept.push_back(std::move(object));
  }
}

void Stream::follow(Stream& leader) {
  const std::uint64_t latest = leader.flush();
  if (!leader.unfinished_.empty()) {
    next_.awaited[leader.timeline_] = latest;
  }
}

std::uint64_t Stream::flush(std::function<void()> done) {
  context_->throw_if_failed();
  if (!next_.empty()) {
    close_commands();
    submit(next_);
    ++submitted_;
    next_.done = std::move(done);
    unfinished_.push_back(std::exchange(next_, {}));
    retire();  // now that the GPU has something to do meanwhile
  }
  return submitted_;
}

void Stream::await(std::uint64_t submission) {
  context_->throw_if_failed();
  if (submission + unfinished_.size() <= submitted_) {
    return;
  }
  if (!context_->gpu.unified) {
    const auto end = std::chrono::steady_clock::now() + kCardSpin;
    while (finished() < submission && std::chrono::steady_clock::now() < end) {
    }
  }
  retire_up_to(submission);
}

bool Stream::retire() {
  context_->throw_if_failed();
  if (!unfinished_.empty()) {
    retire_up_to(finished());
  }
  return unfinished_.empty() && next_.empty();
}

void Stream::close_commands() {
  if (std::exchange(is_recording_, false)) {
    pool_->end(next_.commands.back());
  }
}

void Stream::submit(const Batch& batch) {
  std::vector<VkCommandBuffer> commands;
  for (const Commands& each : batch.commands) {
    commands.push_back(each.get());
  }
  std::vector<VkSemaphore> leaders;
  std::vector<std::uint64_t> values;
  for (const auto& [leader, value] : batch.awaited) {
    leaders.push_back(leader.get());
    values.push_back(value);
  }
  const auto waits = static_cast<std::uint32_t>(leaders.size());
  const std::vector<VkPipelineStageFlags> stages(waits, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
  const VkSemaphore timeline = timeline_.get();
  const std::uint64_t number = submitted_ + 1;
  const VkTimelineSemaphoreSubmitInfo counts{
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .waitSemaphoreValueCount = waits,
      .pWaitSemaphoreValues = values.data(),
      .signalSemaphoreValueCount = 1,
      .pSignalSemaphoreValues = &number};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &counts,
                          .waitSemaphoreCount = waits,
                          .pWaitSemaphores = leaders.data(),
                          .pWaitDstStageMask = stages.data(),
                          .commandBufferCount = static_cast<std::uint32_t>(commands.size()),
                          .pCommandBuffers = commands.data(),
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &timeline};
  const std::lock_guard lock(queue_.mutex);
  context_->check(vk.QueueSubmit(queue_.handle, 1, &info, nullptr), "submit work");
}

std::uint64_t Stream::finished() {
  std::uint64_t count = 0;
  const VkResult result = vk.GetSemaphoreCounterValue(context_->device, timeline_.get(), &count);
  // A driver may release all who wait for a lost device by counting to the end.
  context_->check(count > submitted_ ? VK_ERROR_DEVICE_LOST : result, "finish its work");
  return count;
}

VkResult Stream::block_until(std::uint64_t submission) {
  const VkSemaphore timeline = timeline_.get();
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &timeline,
                                 .pValues = &submission};
  return vk.WaitSemaphores(context_->device, &info, UINT64_MAX);
}

void Stream::retire_up_to(std::uint64_t submission) {
  if (submission + unfinished_.size() <= submitted_) {
    return;
  }
  // Even if the count shows that it has finished: some drivers report a lost device only here.
  context_->check(block_until(submission), "finish its work");
  submission = finished();
  while (submission + unfinished_.size() > submitted_) {
    const Batch oldest = std::move(unfinished_.front());
    unfinished_.pop_front();
    if (oldest.done) {
      oldest.done();
    }
  }
}

}  // namespace colibri::gpu::vulkan
