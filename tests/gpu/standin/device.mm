// The device, and the objects that it makes and that hold no work: buffers, libraries, pipelines.
#include <cstring>
#include <span>
#include <string_view>

#include "compiler.h"
#include "misuse.h"
#include "objc_runtime.h"
#include "objects.h"

using standin::expect;

namespace {

constexpr NSUInteger kMaxBufferLength = 64 << 20;  // far below a Mac's, so that tests meet it
constexpr std::size_t kMaxThreadgroupBytes = 32 << 10;

void report(NSError* __autoreleasing* error, const std::string& text) {
  if (error != nullptr) {
    *error = [StandinError errorWithText:text code:0];
  }
}

}  // namespace

@implementation MTLComputePipelineDescriptor
@end

@implementation MTLCompileOptions

- (instancetype)init {
  self = [super init];
  _fastMathEnabled = YES;
  return self;
}

@end

@implementation StandinBuffer

- (void*)contents {
  return memory->cpu_view();
}

- (uint64_t)gpuAddress {
  return reinterpret_cast<uintptr_t>(memory->gpu_view());
}

@end

@implementation StandinFunction
@end

@implementation StandinLibrary

- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  for (const emulator::KernelInfo& kernel : std::span(table->kernels, table->count)) {
    if (std::strcmp(kernel.name, name.UTF8String) == 0) {
      StandinFunction* function = [StandinFunction new];
      function->kernel = &kernel;
      return function;
    }
  }
  return nil;
}

@end

@implementation StandinPipeline

- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return threads;
}

- (NSUInteger)staticThreadgroupMemoryLength {
  return kernel->threadgroup_bytes * (standin::setting("MTL_SHADER_VALIDATION") ? 2 : 1);
}

- (NSUInteger)threadExecutionWidth {
  return emulator::kSimdWidth;
}

@end

@interface StandinDevice : NSObject <MTLDevice>
@end

@implementation StandinDevice

- (NSString*)name {
  return [NSString stringWithUTF8String:"emulated on the CPU"];
}

- (BOOL)hasUnifiedMemory {
  return YES;
}

- (uint64_t)recommendedMaxWorkingSetSize {
  return standin::working_set_bytes();
}

- (NSUInteger)maxBufferLength {
  return std::max<NSUInteger>(kMaxBufferLength, standin::played_memory_bytes() / 2);
}

- (NSUInteger)maxThreadgroupMemoryLength {
  return kMaxThreadgroupBytes;
}

- (BOOL)respondsToSelector:(SEL)selector {
  const bool is_new = std::string_view(standin::name_of(selector)).starts_with("newResidencySet");
  return (!is_new || standin::has_residency_sets()) && [super respondsToSelector:selector];
}

- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor*)descriptor
                                               error:(NSError**)error {
  expect(standin::has_residency_sets(), "a residency set was asked of a macOS before 15");
  return [StandinResidencySet new];
}

- (NSUInteger)currentAllocatedSize {
  return standin::Allocation::total_bytes();
}

- (BOOL)supportsFamily:(MTLGPUFamily)family {
  return family == MTLGPUFamilyApple7 || family == MTLGPUFamilyMetal3;
}

- (id<MTLCommandQueue>)newCommandQueueWithMaxCommandBufferCount:(NSUInteger)count {
  return [[StandinQueue alloc] initWithCapacity:count];
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  expect(options == MTLResourceStorageModeShared, "only shared, tracked buffers are modelled");
  if (length == 0 || length > self.maxBufferLength) {
    return nil;
  }
  StandinBuffer* buffer = [StandinBuffer new];
  buffer->memory = standin::Allocation::create(length);
  return buffer->memory ? buffer : nil;
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error {
  expect(options != nil && options.languageVersion == MTLLanguageVersion3_0,
         "languageVersion was left to follow the SDK");
  expect(!options.fastMathEnabled, "fast math was left on");
  const standin::Compilation compilation = standin::compile(source.UTF8String);
  if (compilation.table == nullptr) {
    report(error, compilation.errors);
    return nil;
  }
  report(error, "warning: a library that compiles may set the error too");
  StandinLibrary* library = [StandinLibrary new];
  library->table = compilation.table;
  return library;
}

- (id<MTLComputePipelineState>)
    newComputePipelineStateWithDescriptor:(MTLComputePipelineDescriptor*)descriptor
                                  options:(MTLPipelineOption)options
                               reflection:(MTLComputePipelineReflection**)reflection
                                    error:(NSError**)error {
  expect(descriptor.computeFunction != nil, "a pipeline was asked for a nil function");
  const NSUInteger asked = descriptor.maxTotalThreadsPerThreadgroup;
  StandinPipeline* pipeline = [StandinPipeline new];
  pipeline->kernel = static_cast<StandinFunction*>(descriptor.computeFunction)->kernel;
  pipeline->threads =
      asked == 0 ? standin::kUnaskedThreads : std::min(asked, standin::kMostThreads);
  if (pipeline.staticThreadgroupMemoryLength > kMaxThreadgroupBytes) {
    report(error, "it needs more than 32 KB of threadgroup memory");
    return nil;
  }
  return pipeline;
}

@end

id<MTLDevice> MTLCreateSystemDefaultDevice() {
  return standin::setting("COLIBRI_STANDIN_NO_DEVICE") ? nil : [StandinDevice new];
}
