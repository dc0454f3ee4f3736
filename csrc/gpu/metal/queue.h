// A command queue, and what became of the work committed to it.
#pragma once

#import <Metal/Metal.h>

#include <deque>
#include <optional>

#include "gpu/metal/commands.h"

namespace colibri::gpu::metal {

// Once a command buffer has failed, whatever would start or await work throws DeviceError.
class Queue {
 public:
  explicit Queue(id<MTLDevice> device);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // The copy goes at the head of the next command buffer.
  void defer(Copy copy) { deferred_.push_back(std::move(copy)); }

  // Commits the deferred copies and the pass, which may be null, as one command buffer.
  void commit(std::shared_ptr<const ComputePass> pass);

  // Whether all work is done, deferred copies included. Does not wait.
  bool idle();

  void wait();

  void throw_if_failed() const;

  // command_buffers, waits and gpu_busy_ns.
  Counters counters() const;

 private:
  struct Submission {
    id<MTLCommandBuffer> commands;
    // A command buffer retains what is bound, but not what useResource: names.
    std::shared_ptr<const ComputePass> pass;
  };

  void send(std::shared_ptr<const ComputePass> pass);
  void retire_finished();
  void await_unfinished();
  void retire_oldest();

  id<MTLCommandQueue> queue_;
  std::vector<Copy> deferred_;
  std::deque<Submission> unfinished_;
  std::optional<std::string> failure_;
  Index command_buffers_ = 0;
  Index waits_ = 0;
  CFTimeInterval busy_seconds_ = 0;
  CFTimeInterval busy_until_ = 0;
};

}  // namespace colibri::gpu::metal
