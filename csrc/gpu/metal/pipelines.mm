#include "gpu/metal/pipelines.h"

#include <algorithm>

#include "core/errors.h"
#include "gpu/device.h"
#include "gpu/metal/foundation.h"

namespace colibri::gpu {

// Written at build time by cmake/translate_metal.py. The names end in nullptr.
extern const char kMetalSource[];
extern const char* const kMetalKernelNames[];

namespace metal {
namespace {

constexpr NSUInteger kMostThreads = 256;  // of any launch's groups

// Warnings set an NSError too, so here and below only a nil result means failure.
id<MTLLibrary> compile_library(id<MTLDevice> device, std::string& warnings) {
  MTLCompileOptions* options = [MTLCompileOptions new];
  // The default version follows the SDK that we were linked with.
  options.languageVersion = MTLLanguageVersion3_0;
  options.fastMathEnabled = NO;
  NSString* source = [NSString stringWithUTF8String:kMetalSource];
  NSError* error = nil;
  id<MTLLibrary> library = [device newLibraryWithSource:source options:options error:&error];
  if (library == nil) {
    throw DeviceError(concat("Metal could not compile the kernels: ", reason_of(error)));
  }
  warnings = error != nil ? reason_of(error) : "";
  return library;
}

id<MTLComputePipelineState> build_pipeline(id<MTLDevice> device, id<MTLLibrary> library,
                                           const char* name) {
  id<MTLFunction> function = [library newFunctionWithName:[NSString stringWithUTF8String:name]];
  if (function == nil) {
    throw DeviceError(concat("the compiled Metal library lacks the kernel ", name));
  }
  MTLComputePipelineDescriptor* descriptor = [MTLComputePipelineDescriptor new];
  descriptor.computeFunction = function;
  // Left to itself, the compiler may take so many registers that fewer threads fit in a group.
  descriptor.maxTotalThreadsPerThreadgroup = kMostThreads;
  NSError* error = nil;
  id<MTLComputePipelineState> pipeline =
      [device newComputePipelineStateWithDescriptor:descriptor
                                            options:MTLPipelineOptionNone
                                         reflection:nullptr
                                              error:&error];
  if (pipeline == nil) {
    throw DeviceError(concat("Metal could not build the kernel ", name, ": ", reason_of(error)));
  }
  if (pipeline.staticThreadgroupMemoryLength > device.maxThreadgroupMemoryLength) {
    throw DeviceError(concat("the kernel ", name, " needs ", pipeline.staticThreadgroupMemoryLength,
                             " bytes of threadgroup memory, and this GPU has ",
                             device.maxThreadgroupMemoryLength));
  }
  return pipeline;
}

bool is_optional(const std::string& name) {
  return std::ranges::count(kOptionalKernels, name) > 0;
}

Pipelines build_pipelines(id<MTLDevice> device) {
  Pipelines pipelines{};
  id<MTLLibrary> library = compile_library(device, pipelines.warnings);
  pipelines.finish_portion = build_pipeline(device, library, "cb_finish_portion");
  std::string failures;  // all of them, since each would cost an owner another round
  for (const char* const* name = kMetalKernelNames; *name != nullptr; ++name) {
    try {
      id<MTLComputePipelineState> pipeline = build_pipeline(device, library, *name);
      if (is_optional(*name) && pipeline.maxTotalThreadsPerThreadgroup < kMostThreads) {
        throw DeviceError(
            concat("this GPU allows it only ", pipeline.maxTotalThreadsPerThreadgroup, " threads"));
      }
      pipelines.built.emplace(*name, pipeline);
    } catch (const DeviceError& error) {
      if (!is_optional(*name)) {
        failures += concat(failures.empty() ? "" : "; ", error.what());
      }
      pipelines.refused.emplace(*name, error.what());
    }
  }
  if (!failures.empty()) {
    throw DeviceError(failures);
  }
  return pipelines;
}

// Its error names the device and its limits, which no backend will be there to tell.
Pipelines build_or_explain(id<MTLDevice> device) {
  try {
    return build_pipelines(device);
  } catch (const DeviceError& error) {
    throw DeviceError(concat(
        error.what(), " (on ", text_of(device.name), ", with ", device.maxThreadgroupMemoryLength,
        " threadgroup bytes and a working set of ", device.recommendedMaxWorkingSetSize, ")"));
  }
}

}  // namespace

id<MTLDevice> system_device() {
  id<MTLDevice> current = MTLCreateSystemDefaultDevice();
  if (current == nil) {
    throw DeviceError(
        "macOS offers this process no Metal device, as happens in sandboxes and on some headless "
        "machines");
  }
  // The default may change with the displays, but pipelines belong to the device that built them.
  static id<MTLDevice> const first = current;
  return first;
}

const Pipelines& system_pipelines() {
  id<MTLDevice> device = system_device();
  static const Pipelines pipelines = build_or_explain(device);
  return pipelines;
}

}  // namespace metal

std::vector<std::string> compile_metal_kernels() {
  return metal::with_pool([] {
    std::vector<std::string> names;
    for (const auto& entry : metal::system_pipelines().built) {
      names.push_back(entry.first);
    }
    return names;
  });
}

}  // namespace colibri::gpu
