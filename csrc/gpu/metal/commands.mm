#include "gpu/metal/commands.h"

#include <unordered_set>

#include "core/errors.h"
#include "gpu/metal/shared_buffer.h"

namespace colibri::gpu::metal {
namespace {

// The bindings of the opening that each kernel has.
constexpr NSUInteger kFinishedIndex = 29;
constexpr NSUInteger kPortionIndex = 30;

// Metal aborts the process if an encoder is released unended, as an exception would leave it.
class EncodingScope {
 public:
  explicit EncodingScope(id<MTLCommandEncoder> encoder) : encoder_(encoder) {
    if (encoder == nil) {
      throw DeviceError("Metal could not make a command encoder");
    }
  }
  ~EncodingScope() { [encoder_ endEncoding]; }
  EncodingScope(const EncodingScope&) = delete;
  EncodingScope& operator=(const EncodingScope&) = delete;

 private:
  id<MTLCommandEncoder> encoder_;
};

id<MTLComputePipelineState> pipeline_for(const Pipelines& pipelines, const Launch& launch) {
  const auto found = pipelines.built.find(launch.kernel);
  if (found == pipelines.built.end()) {
    throw DeviceError(concat("there is no Metal kernel named ", launch.kernel));
  }
  id<MTLComputePipelineState> pipeline = found->second;
  if (launch.threads > pipeline.maxTotalThreadsPerThreadgroup) {
    throw DeviceError(concat("the kernel ", launch.kernel, " needs groups of ", launch.threads,
                             " threads, and this GPU allows it ",
                             pipeline.maxTotalThreadsPerThreadgroup));
  }
  return pipeline;
}

}  // namespace

// Each copy has its own encoder, since Metal promises to order encoders, and copies may overlap.
void Copy::encode(id<MTLCommandBuffer> commands) const {
  id<MTLBlitCommandEncoder> encoder = [commands blitCommandEncoder];
  const EncodingScope scope(encoder);
  [encoder copyFromBuffer:SharedBuffer::from(*source).handle()
             sourceOffset:0
                 toBuffer:SharedBuffer::from(*destination).handle()
        destinationOffset:offset
                     size:source->size()];
}

ComputePass::ComputePass(const Pipelines& pipelines, std::vector<Launch> launches)
    : launches_(std::move(launches)), finish_portion_(pipelines.finish_portion) {
  for (const Launch& launch : launches_) {
    Dispatch& dispatch = dispatches_.emplace_back();
    dispatch.pipeline = pipeline_for(pipelines, launch);
    for (const Binding& binding : launch.bindings) {
      dispatch.bound.push_back(SharedBuffer::from(*binding.buffer).handle());
    }
    for (const auto& buffer : launch.indirect) {
      dispatch.reached.push_back(SharedBuffer::from(*buffer).handle());
    }
  }
}

void ComputePass::encode(const Portion& portion, const Turn& turn,
                         id<MTLCommandBuffer> commands) const {
  id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
  const EncodingScope scope(encoder);
  [encoder setBuffer:turn.finished offset:0 atIndex:kFinishedIndex];
  std::unordered_set<const Buffer*> named[2];  // for reading, and for writing too
  for (const auto& [index, first_group, groups] : portion.pieces) {
    const Launch& launch = launches_[index];
    const Dispatch& dispatch = dispatches_[index];
    const std::uint32_t place[] = {turn.number, first_group};
    [encoder setComputePipelineState:dispatch.pipeline];
    [encoder setBytes:launch.arguments.data() length:launch.arguments.size() atIndex:0];
    [encoder setBytes:place length:sizeof place atIndex:kPortionIndex];
    for (std::size_t i = 0; i < dispatch.bound.size(); ++i) {
      [encoder setBuffer:dispatch.bound[i] offset:launch.bindings[i].offset atIndex:i + 1];
    }
    const auto usage = static_cast<MTLResourceUsage>(
        MTLResourceUsageRead | (launch.writes_indirect ? NSUInteger{MTLResourceUsageWrite} : 0));
    // This holds for the rest of the encoder.
    for (std::size_t i = 0; i < dispatch.reached.size(); ++i) {
      if (named[launch.writes_indirect].insert(launch.indirect[i].get()).second) {
        [encoder useResource:dispatch.reached[i] usage:usage];
      }
    }
    [encoder dispatchThreadgroups:MTLSize{groups, 1, 1}
            threadsPerThreadgroup:MTLSize{launch.threads, 1, 1}];
  }
  [encoder setComputePipelineState:finish_portion_];
  [encoder dispatchThreadgroups:MTLSize{1, 1, 1} threadsPerThreadgroup:MTLSize{kSimdWidth, 1, 1}];
}

}  // namespace colibri::gpu::metal
