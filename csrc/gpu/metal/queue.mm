#include "gpu/metal/queue.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "gpu/metal/foundation.h"

namespace colibri::gpu::metal {
namespace {

// Metal's default is 64, but a token of 93 layers commits up to 280 before it waits.
constexpr std::size_t kMaxUnfinished = 512;

bool has_finished(id<MTLCommandBuffer> commands) {
  const MTLCommandBufferStatus status = commands.status;
  return status == MTLCommandBufferStatusCompleted || status == MTLCommandBufferStatusError;
}

}  // namespace

Queue::Queue(id<MTLDevice> device)
    : queue_([device newCommandQueueWithMaxCommandBufferCount:kMaxUnfinished]) {
  if (queue_ == nil) {
    throw DeviceError("Metal could not make a command queue");
  }
}

Queue::~Queue() {
  @autoreleasepool {
    await_unfinished();
    queue_ = nil;
  }
}

void Queue::commit(std::shared_ptr<const ComputePass> pass) {
  retire_finished();
  // A full queue would block us anyway, and that wait would go uncounted.
  if (unfinished_.size() == kMaxUnfinished) {
    await_unfinished();
  }
  throw_if_failed();
  try {
    send(std::move(pass));
  } catch (const DeviceError& error) {
    failure_ = error.what();
    throw;
  }
}

bool Queue::idle() {
  retire_finished();
  throw_if_failed();
  return unfinished_.empty() && deferred_.empty();
}

void Queue::wait() {
  if (!deferred_.empty()) {
    commit(nullptr);
  }
  await_unfinished();
  throw_if_failed();
}

void Queue::throw_if_failed() const {
  if (failure_) {
    throw DeviceError(*failure_);
  }
}

Counters Queue::counters() const {
  return {{"command_buffers", command_buffers_},
          {"waits", waits_},
          {"gpu_busy_ns", static_cast<Index>(busy_seconds_ * 1e9)}};
}

void Queue::send(std::shared_ptr<const ComputePass> pass) {
  id<MTLCommandBuffer> commands = [queue_ commandBuffer];
  if (commands == nil) {
    throw DeviceError("Metal could not make a command buffer");
  }
  for (const Copy& copy : std::exchange(deferred_, {})) {
    copy.encode(commands);
  }
  if (pass) {
    pass->encode(commands);
  }
  [commands commit];
  unfinished_.push_back({commands, std::move(pass)});
  ++command_buffers_;
}

void Queue::retire_finished() {
  while (!unfinished_.empty() && has_finished(unfinished_.front().commands)) {
    retire_oldest();
  }
}

void Queue::await_unfinished() {
  if (unfinished_.empty()) {
    return;
  }
  ++waits_;
  // Waiting for the newest first puts this thread to sleep once. It does not vouch for the others:
  // independent command buffers may finish out of order, and any of them may have failed.
  [unfinished_.back().commands waitUntilCompleted];
  while (!unfinished_.empty()) {
    [unfinished_.front().commands waitUntilCompleted];
    retire_oldest();
  }
}

void Queue::retire_oldest() {
  id<MTLCommandBuffer> commands = unfinished_.front().commands;
  unfinished_.pop_front();
  if (commands.status == MTLCommandBufferStatusCompleted) {
    // Command buffers overlap on the GPU, and the time that they share counts once.
    const CFTimeInterval start = std::max(commands.GPUStartTime, busy_until_);
    busy_until_ = std::max(commands.GPUEndTime, start);
    busy_seconds_ += busy_until_ - start;
  } else if (!failure_) {
    failure_ = concat("a Metal command buffer failed: ", reason_of(commands.error));
  }
}

}  // namespace colibri::gpu::metal
