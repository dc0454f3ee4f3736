// The little that a GPU's own API must provide. All else about running on a GPU is portable.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/backend.h"

namespace colibri::gpu {

inline constexpr std::size_t kMaxArgumentBytes = 256;

struct Binding {
  std::shared_ptr<Buffer> buffer;  // from this device's `allocate`
  Index offset;                    // bytes
};

// One kernel over a one-dimensional grid.
struct Launch {
  std::string kernel;                   // its name in metal/
  std::uint32_t groups;                 // at least 1
  std::uint32_t threads;                // of a group: whole simdgroups, at most 256
  std::vector<std::uint8_t> arguments;  // passed by value, as buffer(0)
  std::vector<Binding> bindings;        // buffer(1), buffer(2), ...
  // Buffers that the kernel may read through addresses found in a binding.
  std::vector<std::shared_ptr<Buffer>> indirect;
  bool writes_indirect = false;  // it may write them too
  // In multiply-adds, shared evenly by the groups. Only a kernel's own launches compare by it.
  double work = 0;
  bool may_do_far_less = false;  // for what only the GPU will know, such as a short context
};

// What the choice of kernels and grids depends on.
struct Traits {
  Index cores = 132;              // each runs some 32 simdgroups at once; this is an H100's
  std::set<std::string> lacking;  // of kOptionalKernels
};

// These need more than 16 KB of threadgroup memory, and others can stand in for them.
inline constexpr const char* kOptionalKernels[] = {
    "cb_double_product", "cb_double_product_of_blocks", "cb_matrix_attend", "cb_matrix_product",
    "cb_matrix_product_of_blocks"};

// Launches that run in order, each seeing what the earlier ones wrote. Keeps its device alive.
class CommandList {
 public:
  virtual ~CommandList() = default;

  // Hands the work to the GPU and does not wait for it.
  virtual void submit() = 0;
};

// Submissions, uploads and downloads take effect in the order called. A failure of the device
// throws DeviceError, and so does every later use; a WatchdogError is thrown once. A buffer may be
// dropped at any time: it outlives the work that uses it.
class Device : public std::enable_shared_from_this<Device> {
 public:
  virtual ~Device() = default;

  // For people, such as "Metal (Apple M2)".
  virtual std::string description() const = 0;

  // Running totals: command_buffers, waits (those that had unfinished work to wait for),
  // bytes_to_device (Buffer::store too, where it crosses a bus), bytes_from_device, gpu_busy_ns.
  // A discrete card adds peak_vram_bytes, the most that its buffers have taken together.
  virtual Counters counters() const = 0;

  virtual MemoryLimits memory_limits() const = 0;
  virtual Traits traits() const = 0;
  virtual Facts facts() const = 0;

  // Zero-filled, and aligned to 256 bytes or more. Throws ComputeError when memory is short.
  // A buffer that talks to the GPU when it is freed must be `owned_by_this_process`.
  virtual std::shared_ptr<Buffer> allocate(Index size) = 0;

  // As in Backend.
  virtual std::shared_ptr<Buffer> allocate_pinned(Index) { throw no_bus(); }
  virtual std::unique_ptr<Uploader> make_uploader() { throw no_bus(); }

  virtual std::unique_ptr<CommandList> prepare(std::vector<Launch> launches) = 0;

  // A hint that launches like these will soon be prepared.
  virtual void foresee(const std::vector<Launch>&) {}

  // Does not wait. The bytes are the caller's again on return.
  virtual void upload(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) = 0;

  // Waits, once.
  virtual void download(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) = 0;

  virtual void wait() = 0;
};

// One of the processors that the system's Vulkan drivers offer.
struct VulkanDevice {
  int index;
  std::string name;
  std::string kind;   // "discrete", "integrated", "virtual", "software" or "other"
  Index memory;       // bytes that it can use
  std::string unfit;  // why the kernels cannot run on it; empty if they can
};

using CacheFolder = std::optional<std::filesystem::path>;

// Each is defined only in a build that has its backend, and throws DeviceError saying why it
// cannot start.
std::shared_ptr<Device> open_metal_device();
std::shared_ptr<Device> open_cuda_device();
std::shared_ptr<Device> open_vulkan_device(int index, bool exact, const CacheFolder& cache_folder);
std::vector<VulkanDevice> list_vulkan_devices();

// Compiles every kernel and builds its pipeline on whatever Metal device there is, even one too old
// to run them. Returns the kernels' names.
std::vector<std::string> compile_metal_kernels();

}  // namespace colibri::gpu
