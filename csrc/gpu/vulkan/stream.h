// Work that takes effect in the order given. It gathers until a flush, and is then one submission.
#pragma once

#include <deque>
#include <map>

#include "gpu/vulkan/command_pool.h"

namespace colibri::gpu::vulkan {

// To be used by one thread at a time.
class Stream {
 public:
  Stream(std::shared_ptr<Context> context, Queue& queue);
  ~Stream();  // waits

  const std::shared_ptr<Context>& context() const { return context_; }
  CommandPool& pool() { return *pool_; }

  // To record into, until the next `append` or `flush`. The caller brings its own barriers.
  VkCommandBuffer commands();
  void append(Commands recorded);

  // Until the work that has been given so far is done.
  void keep(std::shared_ptr<const void> object);

  // Later work waits for all that `leader` has been given so far.
  void follow(Stream& leader);

  // Returns the number of the latest submission. `done` is called once it is seen to have finished.
  std::uint64_t flush(std::function<void()> done = {});

  void await(std::uint64_t submission);
  void wait() { await(flush()); }

  // Lets go of what finished submissions kept. Returns whether there is no work left.
  bool retire();

  Index submissions() const { return submitted_; }

 private:
  using Semaphore = std::shared_ptr<std::remove_pointer_t<VkSemaphore>>;

  struct Batch {
    bool empty() const { return commands.empty() && awaited.empty(); }

    std::vector<Commands> commands;
    std::map<Semaphore, std::uint64_t> awaited;
    std::vector<std::shared_ptr<const void>> kept;
    std::function<void()> done;
  };

  void close_commands();
  void submit(const Batch& batch);
  std::uint64_t finished();
  VkResult block_until(std::uint64_t submission);
  void retire_up_to(std::uint64_t submission);

  std::shared_ptr<Context> context_;
  Queue& queue_;
  std::shared_ptr<CommandPool> pool_;
  Semaphore timeline_;  // counts the finished submissions
  std::uint64_t submitted_ = 0;
  Batch next_;
  bool is_recording_ = false;  // into the last of its commands
  std::deque<Batch> unfinished_;
};

}  // namespace colibri::gpu::vulkan
