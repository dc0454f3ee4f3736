#include "gpu/gpu_backend.h"

#include "core/errors.h"
#include "core/process.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

class GpuBackend : public Backend {
 public:
  GpuBackend(std::shared_ptr<Device> device, bool exact)
      : device_(std::move(device)), encoder_(device_.get(), exact) {}

  std::string description() const override { return device_->description(); }

  Counters counters() const override {
    Counters counters = device_->counters();
    counters.insert(totals_.begin(), totals_.end());
    return counters;
  }

  Facts facts() const override {
    Facts facts = device_->facts();
    facts["cores"] = concat(encoder_.cores());
    return facts;
  }

  std::vector<Index> tile_sides() const override { return encoder_.tile_sides(); }
  void use_tile_side(Index side) override { encoder_.use_tile_side(side); }

  std::optional<MemoryLimits> memory_limits() const override { return device_->memory_limits(); }

  std::shared_ptr<Buffer> allocate(Index size) override { return device_->allocate(size); }

  std::shared_ptr<Buffer> allocate_pinned(Index size) override {
    return device_->allocate_pinned(size);
  }

  std::shared_ptr<Uploader> make_uploader() override {
    return owned_by_this_process(device_->make_uploader());
  }

  std::unique_ptr<Program> compile(const Recording& recording) override;

  void foresee(const Recording& recording) override {
    device_->foresee(encoder_.encode(recording));
  }

  void write(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) override {
    buffer->check_range(offset, std::ssize(bytes));
    device_->upload(buffer, offset, bytes);
  }

  void read(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) override {
    buffer->check_range(offset, std::ssize(bytes));
    device_->download(buffer, offset, bytes);
  }

  void wait() override { device_->wait(); }

  void count(const Counters& work) {
    for (const auto& [name, amount] : work) {
      totals_[name] += amount;
    }
  }

 private:
  std::shared_ptr<Device> device_;
  Encoder encoder_;
  Counters totals_{{"gpu_operations", 0}, {"kernel_launches", 0}};
};

class GpuProgram : public Program {
 public:
  GpuProgram(std::shared_ptr<GpuBackend> backend, std::shared_ptr<CommandList> commands,
             Counters work)
      : backend_(std::move(backend)), commands_(std::move(commands)), work_(std::move(work)) {}

  void run() override {
    if (commands_) {
      commands_->submit();
    }
    backend_->count(work_);
  }

 private:
  std::shared_ptr<GpuBackend> backend_;
  std::shared_ptr<CommandList> commands_;  // null if there is nothing to launch
  Counters work_;                          // of one run
};

std::unique_ptr<Program> GpuBackend::compile(const Recording& recording) {
  std::vector<Launch> launches = encoder_.encode(recording);
  Counters work{{"gpu_operations", std::ssize(recording.operations)},
                {"kernel_launches", std::ssize(launches)}};
  for (const Launch& launch : launches) {
    ++work[launch.kernel];
  }
  auto commands =
      launches.empty() ? nullptr : owned_by_this_process(device_->prepare(std::move(launches)));
  auto self = std::static_pointer_cast<GpuBackend>(shared_from_this());
  return std::make_unique<GpuProgram>(std::move(self), std::move(commands), std::move(work));
}

DeviceError not_built(const std::string& name) {
  const std::string reason = name == "cuda"     ? why_no_cuda()
                             : name == "vulkan" ? why_no_vulkan()
                                                : "it is built on macOS";
  return DeviceError(concat("this build of colibri has no ", name, " backend: ", reason));
}

}  // namespace

std::vector<std::string> built_backends() {
  std::vector<std::string> names;
#ifdef COLIBRI_HAS_METAL
  names.emplace_back("metal");
#endif
#ifdef COLIBRI_HAS_CUDA
  names.emplace_back("cuda");
#endif
#ifdef COLIBRI_HAS_VULKAN
  names.emplace_back("vulkan");
#endif
  return names;
}

std::string why_no_cuda() {
#ifdef COLIBRI_WHY_NO_CUDA
  return COLIBRI_WHY_NO_CUDA;
#else
  return "";
#endif
}

std::string why_no_vulkan() {
#ifdef COLIBRI_WHY_NO_VULKAN
  return COLIBRI_WHY_NO_VULKAN;
#else
  return "";
#endif
}

std::vector<VulkanDevice> vulkan_devices() {
#ifdef COLIBRI_HAS_VULKAN
  return list_vulkan_devices();
#else
  throw not_built("vulkan");
#endif
}

std::optional<MacMemory> mac_memory() {
#ifdef COLIBRI_HAS_METAL
  return read_mac_memory();
#else
  return std::nullopt;
#endif
}

bool metal_is_emulated() {
#ifdef COLIBRI_METAL_STANDIN
  return true;
#else
  return false;
#endif
}

std::shared_ptr<Backend> make_backend(const std::string& name, bool exact,
                                      [[maybe_unused]] int device_index,
                                      [[maybe_unused]] const CacheFolder& cache_folder) {
  std::shared_ptr<Device> device;
#ifdef COLIBRI_HAS_METAL
  device = name == "metal" ? open_metal_device() : device;
#endif
#ifdef COLIBRI_HAS_CUDA
  device = name == "cuda" ? open_cuda_device() : device;
#endif
#ifdef COLIBRI_HAS_VULKAN
  device = name == "vulkan" ? open_vulkan_device(device_index, exact, cache_folder) : device;
#endif
  if (!device) {
    throw not_built(name);
  }
  return owned_by_this_process(std::make_unique<GpuBackend>(std::move(device), exact));
}

void count_temporaries(const Recording& recording, bool exact) {
  Encoder(nullptr, exact).encode(recording);
}

std::vector<std::string> compile_kernels() {
#ifdef COLIBRI_HAS_METAL
  return compile_metal_kernels();
#else
  throw not_built("metal");
#endif
}

}  // namespace colibri::gpu
