// A started device and its queues. Any thread may use it.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "gpu/vulkan/adapter.h"

namespace colibri::gpu::vulkan {

// An object of a device, which keeps that device alive.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

struct Queue {
  VkQueue handle = nullptr;
  std::uint32_t family = 0;
  std::mutex mutex;
};

class Context : public std::enable_shared_from_this<Context> {
 public:
  explicit Context(const Adapter& gpu);
  ~Context();

  // Throws DeviceError unless the result is a success. From then on `throw_if_failed` throws that
  // too: a failed submission may have left any buffer half written.
  void check(VkResult result, const char* action);
  void throw_if_failed();
  bool has_failed() const { return failed_; }

  template <typename Handle>
  Owned<Handle> own(Handle handle,
                    void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*)) {
    return {handle, [self = shared_from_this(), destroy](Handle owned) {
              destroy(self->device, owned, nullptr);
            }};
  }

  template <typename Info, typename Handle>
  Owned<Handle> make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*,
                                        Handle*),
                     void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                     const Info& info, const char* action) {
    Handle handle = nullptr;
    check(create(device, &info, nullptr, &handle), action);
    return own(handle, destroy);
  }

  // Two or all of these are one queue where the device has no more. Uploaders have their own since
  // their copies wait for kernels, and would hold up the stores behind them.
  Queue& compute_queue() { return queues_[0]; }
  Queue& store_queue() { return queues_[std::min<std::size_t>(1, last_queue_)]; }
  Queue& uploader_queue() { return queues_[last_queue_]; }

  const Adapter& gpu;
  VkDevice device = nullptr;
  std::array<std::atomic<Index>, VK_MAX_MEMORY_HEAPS> allocated_bytes{};  // by heap

 private:
  std::array<Queue, 3> queues_;
  std::uint32_t last_queue_;
  std::mutex failure_mutex_;
  std::string failure_;  // constant once `failed_` is set
  std::atomic<bool> failed_ = false;
};

}  // namespace colibri::gpu::vulkan
