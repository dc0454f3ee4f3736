// A command queue, and what became of the work committed to it.
#pragma once

#import <Metal/Metal.h>

#include <deque>
#include <optional>

#include "gpu/metal/commands.h"
#include "gpu/metal/shared_buffer.h"

namespace colibri::gpu::metal {

// Once a command buffer has failed, whatever would start or await work throws DeviceError. One
// that the watchdog ended throws a single WatchdogError instead, while smaller portions may help.
class Queue {
 public:
  Queue(id<MTLDevice> device, std::shared_ptr<Residency> residency);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // The copy goes at the head of the next command buffer.
  void defer(Copy copy) { deferred_.push_back(std::move(copy)); }

  // Commits the deferred copies and the pass, with a command buffer for each of its portions.
  void commit(const std::shared_ptr<const ComputePass>& pass);

  // Whether all work is done, deferred copies included. Does not wait.
  bool idle();

  void wait();

  void throw_if_failed() const;

  // command_buffers, waits, gpu_busy_ns and watchdog_kills.
  Counters counters() const;

 private:
  struct Submission {
    id<MTLCommandBuffer> commands;
    // A command buffer retains what is bound, but not what useResource: names.
    std::shared_ptr<const ComputePass> pass;  // null if there are only copies
    Portion portion;
    std::vector<Copy> copies;
  };

  void open();
  void send(std::shared_ptr<const ComputePass> pass, Portion portion);
  void retire_finished();
  void await_unfinished();
  void retire_oldest();
  void throw_if_killed_or_failed();

  id<MTLDevice> device_;
  id<MTLCommandQueue> queue_;
  std::shared_ptr<Residency> residency_;
  Pacer pacer_;
  SharedBuffer finished_;  // as in Turn
  std::uint32_t portions_ = 0;
  std::vector<Copy> deferred_;
  std::deque<Submission> unfinished_;
  std::optional<std::string> failure_;
  std::optional<std::string> kill_;  // Metal's words for one that has yet to be thrown
  std::vector<Copy> doubtful_;       // those of the killed command buffer, and of all after it
  Index kills_ = 0;
  Index command_buffers_ = 0;
  Index waits_ = 0;
  CFTimeInterval busy_seconds_ = 0;
  CFTimeInterval busy_until_ = 0;
};

}  // namespace colibri::gpu::metal
