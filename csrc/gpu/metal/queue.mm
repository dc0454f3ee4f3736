#include "gpu/metal/queue.h"

#include <algorithm>
#include <cstring>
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

// Only the message tells a kill for the display's sake, a hang, and the reset after another's hang.
bool is_from_the_watchdog(NSError* error) {
  const auto says = [&](const char* word) {
    return reason_of(error).find(word) != std::string::npos;
  };
  return error != nil &&
         (error.code == MTLCommandBufferErrorTimeout || says("ImpactingInteractivity") ||
          says("ErrorHang") || says("InnocentVictim"));
}

}  // namespace

Queue::Queue(id<MTLDevice> device, std::shared_ptr<Residency> residency)
    : device_(device),
      residency_(std::move(residency)),
      finished_(device, sizeof(portions_), residency_) {
  open();
}

Queue::~Queue() {
  @autoreleasepool {
    await_unfinished();
    queue_ = nil;
  }
}

void Queue::commit(const std::shared_ptr<const ComputePass>& pass) {
  retire_finished();  // first, so that the pacer knows the latest
  for (Portion& portion : pacer_.divide(pass->launches())) {
    send(pass, std::move(portion));
  }
}

bool Queue::idle() {
  retire_finished();
  throw_if_killed_or_failed();
  return unfinished_.empty() && deferred_.empty();
}

void Queue::wait() {
  if (!deferred_.empty()) {
    send(nullptr, {});
  }
  await_unfinished();
  throw_if_killed_or_failed();
}

void Queue::throw_if_failed() const {
  if (failure_) {
    throw DeviceError(*failure_);
  }
}

Counters Queue::counters() const {
  return {{"command_buffers", command_buffers_},
          {"waits", waits_},
          {"watchdog_kills", kills_},
          {"gpu_busy_ns", static_cast<Index>(busy_seconds_ * 1e9)}};
}

void Queue::open() {
  queue_ = [device_ newCommandQueueWithMaxCommandBufferCount:kMaxUnfinished];
  if (queue_ == nil) {
    failure_ = "Metal could not make a command queue";
  }
  throw_if_failed();
}

void Queue::send(std::shared_ptr<const ComputePass> pass, Portion portion) {
  // A full queue would block us anyway, and that wait would go uncounted.
  if (unfinished_.size() == kMaxUnfinished) {
    await_unfinished();
  }
  throw_if_killed_or_failed();
  try {
    id<MTLCommandBuffer> commands = [queue_ commandBuffer];
    if (commands == nil) {
      throw DeviceError("Metal could not make a command buffer");
    }
    for (const Copy& copy : deferred_) {
      copy.encode(commands);
    }
    if (pass) {
      pass->encode(portion, {finished_.handle(), portions_++}, commands);
    }
    residency_->note_work();
    [commands commit];
    unfinished_.push_back(
        {commands, std::move(pass), std::move(portion), std::exchange(deferred_, {})});
    ++command_buffers_;
  } catch (const DeviceError& error) {
    failure_ = error.what();
    throw;
  }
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
  const Submission oldest = std::move(unfinished_.front());
  id<MTLCommandBuffer> commands = oldest.commands;
  unfinished_.pop_front();
  const bool completed = commands.status == MTLCommandBufferStatusCompleted;
  if (!completed && !kill_ && !failure_) {
    const std::string reason = concat("a Metal command buffer failed: ", reason_of(commands.error));
    (is_from_the_watchdog(commands.error) ? kill_ : failure_) = reason;
  }
  if (kill_) {
    doubtful_.insert(doubtful_.end(), oldest.copies.begin(), oldest.copies.end());
  } else if (completed) {
    // Command buffers overlap on the GPU, and the time that they share counts once.
    const CFTimeInterval start = std::max(commands.GPUStartTime, busy_until_);
    busy_until_ = std::max(commands.GPUEndTime, start);
    busy_seconds_ += busy_until_ - start;
    pacer_.record(oldest.portion, busy_until_ - start);
  }
}

void Queue::throw_if_killed_or_failed() {
  if (!kill_) {
    return throw_if_failed();
  }
  await_unfinished();
  const std::string reason = *std::exchange(kill_, std::nullopt);
  ++kills_;
  for (std::vector<Copy>* copies : {&doubtful_, &deferred_}) {
    for (const auto& [source, destination, offset] : std::exchange(*copies, {})) {
      destination->store(offset, ConstBytes(source->host(), source->size()));
    }
  }
  std::memcpy(finished_.host(), &portions_, sizeof(portions_));
  if (!pacer_.tighten()) {
    failure_ = reason;
  }
  open();  // Metal may ignore all later work of a queue that has had an error.
  throw WatchdogError(reason);
}

}  // namespace colibri::gpu::metal
