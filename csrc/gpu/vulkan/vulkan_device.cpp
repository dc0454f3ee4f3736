// The Device of any GPU with Vulkan 1.3. All of a backend's work goes in order through one stream.
#include <algorithm>
#include <utility>

#include "gpu/device.h"
#include "gpu/vulkan/runner.h"
#include "gpu/vulkan/uploader.h"

namespace colibri::gpu {
namespace vulkan {
namespace {

// What all the backends on one GPU share.
struct Shared {
  explicit Shared(const Adapter& gpu) : context(std::make_shared<Context>(gpu)) {}

  std::shared_ptr<Context> context;
  std::shared_ptr<Allocator> allocator = std::make_shared<Allocator>(context);
  std::shared_ptr<Pipelines> pipelines = std::make_shared<Pipelines>(context);
};

// It stays for the next backend, since its pipelines were slow to compile, unless it has failed.
Shared shared_for(const Adapter& gpu) {
  static std::mutex mutex;
  // Never destroyed: by the time that a process exits, its driver may be gone.
  static auto& started = *new std::map<const Adapter*, Shared>;
  const std::lock_guard lock(mutex);
  std::erase_if(started, [](const auto& entry) { return entry.second.context->has_failed(); });
  return started.try_emplace(&gpu, gpu).first->second;
}

const char* yes_or_no(bool answer) {
  return answer ? "yes" : "no";
}

class VulkanGpu : public Device {
 public:
  VulkanGpu(const Adapter& gpu, bool exact, CacheFolder cache_folder)
      : gpu_(gpu), shared_(shared_for(gpu)), cache_folder_(std::move(cache_folder)) {
    const std::uint32_t found = probe(Variant::kPlain);
    if (!(found & kLanesMeet)) {  // every sum would be wrong, and a named backend has no self-check
      throw DeviceError(concat("Vulkan cannot use ", gpu.properties.deviceName,
                               ": its subgroups do not have the ", gpu.least_subgroup,
                               " neighbouring threads that its driver reports"));
    }
    // A sample is no proof, so exact arithmetic mends every quotient.
    choice_.findings = found & (kFusesFma | kFlushesDenormals | (exact ? 0u : kRoundsQuotients));
    // Fast arithmetic relies on a fused fma too, and can do with denormals.
    const bool needs_mending =
        !(choice_.findings & kFusesFma) || (exact && !(choice_.findings & kFlushesDenormals));
    if (needs_mending && gpu.features.core.features.shaderFloat64) {
      choice_.variants.push_back(Variant::kCareful);
    }
    if (gpu.has_matrices) {
      choice_.findings |= probe(Variant::kMatrices) & kKnownFragments;
      choice_.variants.push_back(Variant::kMatrices);
    }
    choice_.variants.push_back(Variant::kPlain);
  }

  std::string description() const override {
    return concat("Vulkan (", gpu_.properties.deviceName, ")");
  }

  Counters counters() const override {
    Counters counters = runner_->counters();
    counters.insert({{"submissions", runner_->stream().submissions()},
                     {"waits", waits_},
                     {"bytes_to_device", buffers_->bytes_to_device.load()},
                     {"bytes_from_device", bytes_from_device_}});
    if (!gpu_.unified) {
      counters["peak_vram_bytes"] = buffers_->peak_bytes;
      counters["unpinned_upload_bytes"] = buffers_->unpinned_bytes;
    }
    return counters;
  }

  MemoryLimits memory_limits() const override {
    free_dropped_buffers();
    return shared_.allocator->limits();
  }

  Traits traits() const override {
    Traits traits{gpu_.cores, {}};
    for (const char* kernel : kOptionalKernels) {
      if (choice_.find(kernel, kMostThreads) == nullptr) {
        traits.lacking.insert(kernel);
      }
    }
    return traits;
  }

  Facts facts() const override {
    const std::uint32_t version = gpu_.properties.apiVersion;
    Facts facts{
        {"device", gpu_.properties.deviceName},
        {"kind", gpu_.kind()},
        {"driver", gpu_.driver},
        {"api_version", concat(VK_API_VERSION_MAJOR(version), ".", VK_API_VERSION_MINOR(version),
                               ".", VK_API_VERSION_PATCH(version))},
        {"subgroup_size", concat(gpu_.least_subgroup)},
        {"cooperative_matrices", yes_or_no(gpu_.has_matrices)},
        {"known_fragments", yes_or_no(choice_.findings & kKnownFragments)},
        {"fuses_fma", yes_or_no(choice_.findings & kFusesFma)},
        {"own_quotients", yes_or_no(choice_.findings & kRoundsQuotients)},
        {"careful_kernels", yes_or_no(choice_.variants.front() == Variant::kCareful)},
        {"flushes_denormals", yes_or_no(choice_.findings & kFlushesDenormals)},
        {"float_modes", ""},
        {"largest_allocation", concat(gpu_.largest_allocation)},
        {"threadgroup_bytes", concat(gpu_.limits().maxComputeSharedMemorySize)},
        {"copy_queues", concat(gpu_.copy_queues)},
        {"pipelines", concat(shared_.pipelines->count())}};
    for (const FloatMode& mode : gpu_.float_modes) {
      std::string& modes = facts["float_modes"];
      modes += concat(modes.empty() ? "" : ", ", mode.name, " ", mode.bits);
    }
    for (const std::string& kernel : traits().lacking) {
      facts[kernel] = "left out: it needs more threadgroup memory";
    }
    return facts;
  }

  std::shared_ptr<Buffer> allocate(Index size) override {
    free_dropped_buffers();
    return buffers_->allocate(size);
  }

  std::shared_ptr<Buffer> allocate_pinned(Index size) override {
    return gpu_.unified ? throw no_bus() : vulkan::allocate_pinned(shared_.context, size);
  }

  std::unique_ptr<Uploader> make_uploader() override {
    return gpu_.unified ? throw no_bus()
                        : vulkan::make_uploader(buffers_, {runner_, &runner_->stream()});
  }

  std::unique_ptr<CommandList> prepare(std::vector<Launch> launches) override {
    return std::make_unique<VulkanCommandList>(
        std::static_pointer_cast<VulkanGpu>(shared_from_this()),
        make_replay(std::move(launches), choice_, *runner_));
  }

  void foresee(const std::vector<Launch>& launches) override {
    std::ranges::copy(choice_.keys_for(launches), std::back_inserter(foreseen_));
  }

  void upload(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) override {
    if (!gpu_.unified && buffer->host() != nullptr) {  // pinned, and so filled without the card
      return buffer->store(offset, bytes);
    }
    const Block& block = buffers_->block_of(*buffer, offset, std::ssize(bytes));
    // Nothing orders the host against the GPU, so behind unfinished work the GPU must copy.
    if (gpu_.unified && runner_->stream().retire()) {
      buffer->store(offset, bytes);
    } else {
      runner_->copier().upload(block.start + offset, bytes);
      runner_->stream().keep(buffer);
      has_queued_ = has_copied_ = true;
    }
    buffers_->bytes_to_device += std::ssize(bytes);
  }

  void download(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) override {
    const Block& block = buffers_->block_of(*buffer, offset, std::ssize(bytes));
    const bool reads_in_place = block.host != nullptr && block.is_cached;
    if (!reads_in_place) {
      runner_->copier().download(block.start + offset, bytes);
    }
    wait();
    if (reads_in_place) {
      std::copy_n(block.host + offset, bytes.size(), bytes.begin());
    }
    bytes_from_device_ += std::ssize(bytes);
  }

  void wait() override {
    if (std::exchange(has_copied_, false) && gpu_.unified) {
      show_to_host(runner_->stream().commands());
    }
    runner_->stream().wait();
    waits_ += std::exchange(has_queued_, false);
  }

 private:
  class VulkanCommandList : public CommandList {
   public:
    VulkanCommandList(std::shared_ptr<VulkanGpu> device, Replay replay)
        : device_(std::move(device)), replay_(std::move(replay)) {}

    void submit() override {
      device_->runner_->run(replay_);
      device_->has_queued_ = true;
      device_->has_copied_ = false;
    }

   private:
    std::shared_ptr<VulkanGpu> device_;
    Replay replay_;
  };

  // Unfinished work may hold some, and a caller that has dropped them counts on their room.
  void free_dropped_buffers() const { runner_->stream().wait(); }

  Replay make_replay(std::vector<Launch> launches, const ShaderChoice& choice, Runner& runner) {
    shared_.context->throw_if_failed();
    const std::vector<PipelineKey> keys = choice.keys_for(launches);
    const auto dispatches = std::make_shared<const Dispatches>(
        std::move(launches), keys, shared_.pipelines->get(keys, foreseen_, cache_folder_),
        shared_.pipelines, *buffers_, *shared_.allocator);
    dispatches->upload_records(runner.copier());
    runner.stream().keep(dispatches);
    return {dispatches};
  }

  // The bits of Finding. It has its own runner and buffers, so that it shows in no counter.
  std::uint32_t probe(Variant variant) {
    const auto buffers = std::make_shared<Buffers>(shared_.context, shared_.allocator);
    const std::shared_ptr<Buffer> inputs = buffers->allocate(sizeof kProbeInputs);
    std::uint32_t findings = 0;
    const std::shared_ptr<Buffer> result = buffers->allocate(sizeof findings);
    const Region place = buffers->block_of(*result, 0, sizeof findings).start;
    Runner runner(shared_.context);
    runner.copier().upload(
        buffers->block_of(*inputs, 0, sizeof kProbeInputs).start,
        {reinterpret_cast<const std::uint8_t*>(kProbeInputs), sizeof kProbeInputs});
    const Launch launch{.kernel = "cb_probe",
                        .groups = 1,
                        .threads = kLanes,
                        .arguments = std::vector<std::uint8_t>(kMaxArgumentBytes),
                        .bindings = {{inputs, 0}, {result, 0}}};
    Replay replay = make_replay({launch}, {gpu_, {variant, Variant::kPlain}}, runner);
    runner.run(replay);
    runner.copier().download(place, {reinterpret_cast<std::uint8_t*>(&findings), sizeof findings});
    return findings;
  }

  const Adapter& gpu_;
  Shared shared_;
  CacheFolder cache_folder_;
  ShaderChoice choice_{gpu_};
  std::deque<PipelineKey> foreseen_;
  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>(shared_.context, shared_.allocator);
  std::shared_ptr<Runner> runner_ = std::make_shared<Runner>(shared_.context);
  bool has_queued_ = false;  // work, since the last wait
  bool has_copied_ = false;  // since the last wait or launch, which show all writes to the host
  Index waits_ = 0;
  Index bytes_from_device_ = 0;
};

}  // namespace
}  // namespace vulkan

std::vector<VulkanDevice> list_vulkan_devices() {
  std::vector<VulkanDevice> devices;
  for (const vulkan::Adapter& gpu : vulkan::adapters()) {
    devices.push_back({static_cast<int>(devices.size()), gpu.properties.deviceName, gpu.kind(),
                       gpu.buffer_bytes(), gpu.unfit});
  }
  return devices;
}

std::shared_ptr<Device> open_vulkan_device(int index, bool exact, const CacheFolder& cache_folder) {
  const std::vector<vulkan::Adapter>& gpus = vulkan::adapters();
  if (index < 0 || index >= std::ssize(gpus)) {
    throw DeviceError(concat("Vulkan has no device ", index, ": its drivers offer ", gpus.size()));
  }
  const vulkan::Adapter& gpu = gpus[index];
  if (!gpu.unfit.empty()) {
    throw DeviceError(concat("Vulkan cannot use ", gpu.properties.deviceName, ": ", gpu.unfit));
  }
  return std::make_shared<vulkan::VulkanGpu>(gpu, exact, cache_folder);
}

}  // namespace colibri::gpu
