#include "gpu/vulkan/pipelines.h"

#include <malloc.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>

#include "gpu/vulkan/pushed_record.h"

namespace colibri::gpu::vulkan {
namespace {

// Of a batch, for each compiling thread. With fewer, threads idle while the slowest pipeline ends.
// With more, an interrupt waits longer, since it is noticed between batches.
constexpr std::size_t kBatchShare = 4;
constexpr unsigned kMostCompilingThreads = 16;  // NVIDIA's driver takes some 200 MB in each

std::size_t compiling_threads() {
  return std::clamp(std::thread::hardware_concurrency(), 1u, kMostCompilingThreads);
}

}  // namespace

bool PipelineKey::operator<(const PipelineKey& other) const {
  return shader != other.shader ? shader < other.shader
                                : std::memcmp(&constants, &other.constants, sizeof constants) < 0;
}

const Shader* ShaderChoice::find(std::string_view kernel, std::uint32_t threads) const {
  const std::uint32_t exchanging = gpu.least_subgroup < kLanes ? threads : 0;
  for (const Variant variant : variants) {
    for (const Shader& shader : shaders()) {
      if (shader.variant == variant && kernel == shader.name &&
          shader.threadgroup_bytes + exchanging * shader.exchange_bytes <=
              gpu.limits().maxComputeSharedMemorySize) {
        return &shader;
      }
    }
  }
  return nullptr;
}

PipelineKey ShaderChoice::key_for(const Launch& launch) const {
  const Shader* shader = find(launch.kernel, launch.threads);
  if (shader == nullptr) {
    throw DeviceError(concat("there is no Vulkan kernel ", launch.kernel, " that fits this GPU's ",
                             gpu.limits().maxComputeSharedMemorySize, " bytes of shared memory"));
  }
  require(launch.arguments.size() >= shader->argument_bytes &&
              launch.arguments.size() <= kMaxArgumentBytes,
          shader->name, shader->argument_bytes, " bytes of arguments, got ",
          launch.arguments.size());
  require(launch.bindings.size() >= shader->bindings, shader->name, shader->bindings,
          " bindings, got ", launch.bindings.size());
  Specialization constants{launch.threads, gpu.least_subgroup, findings, 0,
                           gpu.limits().maxComputeWorkGroupCount[0]};
  if (shader->format_offset >= 0) {
    std::memcpy(&constants.format, &launch.arguments[shader->format_offset],
                sizeof constants.format);
  }
  return {shader, constants};
}

std::vector<PipelineKey> ShaderChoice::keys_for(const std::vector<Launch>& launches) const {
  std::vector<PipelineKey> keys;
  for (const Launch& launch : launches) {
    keys.push_back(key_for(launch));
  }
  return keys;
}

Pipelines::Pipelines(std::shared_ptr<Context> context) : context_(std::move(context)) {
  const VkDescriptorSetLayoutBinding record{
      .descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
      .descriptorCount = 1,
      .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  set_layout_ = context_->make(vk.CreateDescriptorSetLayout, vk.DestroyDescriptorSetLayout,
                               {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                .bindingCount = 1,
                                .pBindings = &record},
                               "make a layout");
  const VkDescriptorSetLayout set = set_layout_.get();
  const VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0, most_pushed_bytes()};
  layout_ = context_->make(vk.CreatePipelineLayout, vk.DestroyPipelineLayout,
                           {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                            .setLayoutCount = 1,
                            .pSetLayouts = &set,
                            .pushConstantRangeCount = 1,
                            .pPushConstantRanges = &pushed},
                           "make a layout");
  cache_ = make_cache("");
}

std::vector<VkPipeline> Pipelines::get(const std::vector<PipelineKey>& keys,
                                       std::deque<PipelineKey>& foreseen,
                                       const CacheFolder& folder) {
  const std::lock_guard lock(mutex_);
  std::set<PipelineKey> missing(keys.begin(), keys.end());
  std::erase_if(missing, [&](const PipelineKey& key) { return compiled_.contains(key); });
  if (!missing.empty()) {
    Stored* stored = folder ? &load(*folder) : nullptr;
    compile_all(fill_batch(missing, foreseen), missing);
    if (stored != nullptr) {
      save(*stored);
    }
    malloc_trim(0);  // What the compiler freed would otherwise stay in its threads' heaps.
  }
  std::vector<VkPipeline> pipelines;
  for (const PipelineKey& key : keys) {
    pipelines.push_back(compiled_.at(key).get());
  }
  return pipelines;
}

Index Pipelines::count() {
  const std::lock_guard lock(mutex_);
  return std::ssize(compiled_);
}

std::uint32_t Pipelines::most_pushed_bytes() const {
  return std::min(context_->gpu.limits().maxPushConstantsSize, kMostRecordBytes);
}

std::set<PipelineKey> Pipelines::fill_batch(std::set<PipelineKey> batch,
                                            std::deque<PipelineKey>& foreseen) const {
  while (!foreseen.empty() && batch.size() < kBatchShare * compiling_threads()) {
    if (!compiled_.contains(foreseen.front())) {
      batch.insert(foreseen.front());
    }
    foreseen.pop_front();
  }
  return batch;
}

// Null if the driver refuses one that is not needed.
Owned<VkPipeline> Pipelines::compile(const PipelineKey& key, bool is_needed) const {
  const Adapter& gpu = context_->gpu;
  const std::string action = concat("compile the kernel ", key.shader->name);
  std::vector<std::uint32_t> words = with_float_modes(key.shader->words, gpu.float_modes);
  if (pushes(*key.shader)) {
    words = with_pushed_record(words);
  }
  const auto module = context_->make(vk.CreateShaderModule, vk.DestroyShaderModule,
                                     {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = 4 * words.size(),
                                      .pCode = words.data()},
                                     action.c_str());
  std::array<VkSpecializationMapEntry, sizeof(Specialization) / 4> entries;
  for (std::uint32_t id = 0; id < entries.size(); ++id) {
    entries[id] = {id, 4 * id, 4};
  }
  const VkSpecializationInfo constants{entries.size(), entries.data(), sizeof key.constants,
                                       &key.constants};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = kLanes};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .pNext = gpu.chooses_subgroup ? &lanes : nullptr,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module.get(),
                .pName = "main",
                .pSpecializationInfo = &constants},
      .layout = layout_.get()};
  if (key.constants.threads % gpu.most_subgroup == 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline pipeline = nullptr;
  const VkResult result =
      vk.CreateComputePipelines(context_->device, cache_.get(), 1, &info, nullptr, &pipeline);
  if (result != VK_SUCCESS && !is_needed) {
    return nullptr;
  }
  context_->check(result, action.c_str());
  return context_->own(pipeline, vk.DestroyPipeline);
}

// One may take a second, so they are compiled side by side.
void Pipelines::compile_all(const std::set<PipelineKey>& batch,
                            const std::set<PipelineKey>& needed) {
  const std::vector<PipelineKey> keys(batch.begin(), batch.end());
  std::vector<Owned<VkPipeline>> made(keys.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < keys.size(); i = next++) {
      made[i] = compile(keys[i], needed.contains(keys[i]));
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(keys.size(), compiling_threads())) {
    helpers.push_back(std::async(work));  // which does without a thread if it can get none
  }
  work();
  for (std::future<void>& helper : helpers) {
    helper.get();
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (made[i]) {
      compiled_[keys[i]] = std::move(made[i]);
    }
  }
}

Owned<VkPipelineCache> Pipelines::make_cache(const std::string& content) const {
  return context_->make(vk.CreatePipelineCache, vk.DestroyPipelineCache,
                        {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                         .initialDataSize = content.size(),
                         .pInitialData = content.empty() ? nullptr : content.data()},
                        "make a pipeline cache");
}

Pipelines::Stored& Pipelines::load(const std::filesystem::path& folder) {
  if (!stored_.contains(folder)) {
    const CacheFile file(folder, context_->gpu);
    const std::string content = file.read();
    const Owned<VkPipelineCache> loaded = make_cache(content);
    const VkPipelineCache source = loaded.get();
    context_->check(vk.MergePipelineCaches(context_->device, cache_.get(), 1, &source),
                    "read the pipeline cache");
    stored_.emplace(folder, Stored{file, content.size()});
  }
  return stored_.at(folder);
}

void Pipelines::save(Stored& stored) const {
  std::size_t size = 0;
  vk.GetPipelineCacheData(context_->device, cache_.get(), &size, nullptr);
  if (size <= stored.size) {
    return;
  }
  std::string content(size, '\0');
  if (vk.GetPipelineCacheData(context_->device, cache_.get(), &size, content.data()) ==
      VK_SUCCESS) {
    content.resize(size);
    stored.file.write(content);
    stored.size = size;
  }
}

}  // namespace colibri::gpu::vulkan
