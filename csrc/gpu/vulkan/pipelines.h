// The kernels as a driver compiles them, each when it is first needed. Any thread may use this.
#pragma once

#include <deque>
#include <map>

#include "gpu/vulkan/cache_file.h"
#include "gpu/vulkan/context.h"
#include "gpu/vulkan/shaders.h"

namespace colibri::gpu::vulkan {

struct PipelineKey {
  bool operator<(const PipelineKey& other) const;

  const Shader* shader;
  Specialization constants;
};

// Which module and which constants a launch gets.
struct ShaderChoice {
  // The first of `variants` that the kernel has and that the GPU has the memory for. Null if none.
  const Shader* find(std::string_view kernel, std::uint32_t threads) const;

  PipelineKey key_for(const Launch& launch) const;
  std::vector<PipelineKey> keys_for(const std::vector<Launch>& launches) const;

  const Adapter& gpu;
  std::vector<Variant> variants;
  std::uint32_t findings = 0;
};

class Pipelines {
 public:
  explicit Pipelines(std::shared_ptr<Context> context);

  // They last as long as this does. If any must be compiled, some more are taken from the front of
  // `foreseen`. One of those that fails is left to fail when it is needed.
  std::vector<VkPipeline> get(const std::vector<PipelineKey>& keys,
                              std::deque<PipelineKey>& foreseen, const CacheFolder& folder);

  Index count();

  // Whether its record goes in push constants, and not in the uniform buffer.
  bool pushes(const Shader& shader) const { return shader.record_bytes() <= most_pushed_bytes(); }

  VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }
  VkPipelineLayout layout() const { return layout_.get(); }

 private:
  struct Stored {
    CacheFile file;
    std::size_t size;  // of its content, which only grows
  };

  std::uint32_t most_pushed_bytes() const;
  std::set<PipelineKey> fill_batch(std::set<PipelineKey> batch,
                                   std::deque<PipelineKey>& foreseen) const;
  Owned<VkPipeline> compile(const PipelineKey& key, bool is_needed) const;
  void compile_all(const std::set<PipelineKey>& batch, const std::set<PipelineKey>& needed);
  Owned<VkPipelineCache> make_cache(const std::string& content) const;
  Stored& load(const std::filesystem::path& folder);
  void save(Stored& stored) const;

  std::shared_ptr<Context> context_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  std::mutex mutex_;  // guards the rest
  Owned<VkPipelineCache> cache_;
  std::map<std::filesystem::path, Stored> stored_;  // by folder
  std::map<PipelineKey, Owned<VkPipeline>> compiled_;
};

}  // namespace colibri::gpu::vulkan
