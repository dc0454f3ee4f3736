// Hosts that use Metal wrongly, each in one way, and a few that use it well.
#import <Metal/Metal.h>

#include <thread>
#include <vector>

#include "cases.h"

namespace colibri::gpu {
extern const char kMetalSource[];
}

namespace {

struct Arguments {
  uint32_t count;
  uint32_t amount;
};

uint32_t& first_word(id<MTLBuffer> buffer) {
  return *static_cast<uint32_t*>([buffer contents]);
}

// Starts with an open encoder on which cb_add is ready to turn a 40 into a 42.
struct Host {
  id<MTLDevice> device = MTLCreateSystemDefaultDevice();
  MTLCompileOptions* options = [MTLCompileOptions new];
  id<MTLCommandQueue> queue = [device newCommandQueueWithMaxCommandBufferCount:64];
  id<MTLResidencySet> set = new_set();
  id<MTLBuffer> finished = allocate(4);
  id<MTLBuffer> source = allocate(128);
  id<MTLBuffer> out = allocate(128);
  id<MTLBuffer> table = allocate(8);
  id<MTLLibrary> library;
  id<MTLCommandBuffer> commands;
  id<MTLComputeCommandEncoder> encoder;

  Host() {
    options.languageVersion = MTLLanguageVersion3_0;
    options.fastMathEnabled = NO;
    library = compile(colibri::gpu::kMetalSource);
    CHECK(library != nil);
    first_word(source) = 40;
    begin();
    choose("cb_add");
    bind(source, out);
  }

  id<MTLResidencySet> new_set() {
    return [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:nullptr];
  }

  id<MTLBuffer> unwired(NSUInteger length) {
    return [device newBufferWithLength:length options:MTLResourceStorageModeShared];
  }

  id<MTLBuffer> allocate(NSUInteger length) {
    id<MTLBuffer> buffer = unwired(length);
    if (buffer != nil) {
      [set addAllocation:buffer];
      [set commit];
      [set requestResidency];
    }
    return buffer;
  }

  id<MTLLibrary> compile(const char* text) {
    NSError* error = nil;
    id<MTLLibrary> result = [device newLibraryWithSource:[NSString stringWithUTF8String:text]
                                                 options:options
                                                   error:&error];
    if (result == nil) {
      std::cerr << error.localizedDescription.UTF8String << std::endl;
    }
    return result;
  }

  void begin() {
    commands = [queue commandBuffer];
    encoder = [commands computeCommandEncoder];
  }

  void choose(const char* kernel, NSUInteger threads = 256) {
    MTLComputePipelineDescriptor* descriptor = [MTLComputePipelineDescriptor new];
    descriptor.computeFunction =
        [library newFunctionWithName:[NSString stringWithUTF8String:kernel]];
    descriptor.maxTotalThreadsPerThreadgroup = threads;
    [encoder
        setComputePipelineState:[device newComputePipelineStateWithDescriptor:descriptor
                                                                      options:MTLPipelineOptionNone
                                                                   reflection:nullptr
                                                                        error:nullptr]];
    const uint32_t portion[2] = {};
    [encoder setBuffer:finished offset:0 atIndex:29];
    [encoder setBytes:portion length:sizeof portion atIndex:30];
    const Arguments arguments{32, 2};
    [encoder setBytes:&arguments length:sizeof arguments atIndex:0];
  }

  void bind(id<MTLBuffer> first, id<MTLBuffer> second) {
    [encoder setBuffer:first offset:0 atIndex:1];
    [encoder setBuffer:second offset:0 atIndex:2];
  }

  // The kernel will reach `source` through its address.
  void choose_indirect(const char* kernel, id<MTLBuffer> second) {
    *static_cast<uint64_t*>([table contents]) = source.gpuAddress;
    choose(kernel);
    bind(table, second);
  }

  void dispatch(NSUInteger groups = 1, NSUInteger threads = 32) {
    [encoder dispatchThreadgroups:MTLSize{groups, 1, 1}
            threadsPerThreadgroup:MTLSize{threads, 1, 1}];
  }

  void commit() {
    [encoder endEncoding];
    [commands commit];
  }

  void finish() {
    dispatch();
    commit();
    [commands waitUntilCompleted];
    if (commands.error != nil) {
      std::cerr << commands.error.localizedDescription.UTF8String << std::endl;
    }
    CHECK(commands.status == MTLCommandBufferStatusCompleted);
    CHECK(first_word(out) == 42);
  }
};

void share_between_threads(Host& host) {
  const auto retain_and_release = [&host] {
    for (int round = 0; round < 200; ++round) {
      const std::vector<id<MTLBuffer>> references(1000, host.source);
    }
  };
  const NSUInteger before = host.device.currentAllocatedSize;
  {
    const std::jthread first(retain_and_release);
    const std::jthread second(retain_and_release);
  }
  CHECK(host.device.currentAllocatedSize == before);
  host.finish();
}

const Cases<Host> kCases = {
    {"correct", [](Host& host) { host.finish(); }},
    {"correct_indirect",
     [](Host& host) {
       host.choose_indirect("cb_read_through", host.out);
       [host.encoder useResource:host.source usage:MTLResourceUsageRead];
       host.finish();
     }},
    {"correct_threads", share_between_threads},
    {"read_before_wait",
     [](Host& host) {
       host.dispatch();
       host.commit();
       CHECK(first_word(host.out) == 42);
     }},
    {"no_use_resource",
     [](Host& host) {
       host.dispatch();  // opens `source`, which must close again
       host.choose_indirect("cb_read_through", host.out);
       host.finish();
     }},
    {"write_to_read_resource",
     [](Host& host) {
       host.choose_indirect("cb_write_through", host.out);
       [host.encoder useResource:host.source usage:MTLResourceUsageRead];
       host.finish();
     }},
    {"write_to_const_binding",
     [](Host& host) {
       host.choose_indirect("cb_write_through", host.source);
       host.finish();
     }},
    {"released_resource",
     [](Host& host) {
       @autoreleasepool {
         [host.encoder useResource:host.unwired(4) usage:MTLResourceUsageRead];
       }
       host.finish();
     }},
    {"unbound_index",
     [](Host& host) {
       host.commit();
       host.begin();
       host.choose("cb_add");
       host.finish();
     }},
    {"short_arguments",
     [](Host& host) {
       const uint32_t count = 32;
       [host.encoder setBytes:&count length:sizeof count atIndex:0];
       host.finish();
     }},
    {"long_arguments",
     [](Host& host) {
       const char bytes[4096] = {};
       [host.encoder setBytes:bytes length:sizeof bytes atIndex:0];
     }},
    {"misaligned_offset",
     [](Host& host) {
       [host.encoder setBuffer:host.source offset:2 atIndex:1];
       host.finish();
     }},
    {"misaligned_copy",
     [](Host& host) {
       [host.encoder endEncoding];
       [[host.commands blitCommandEncoder] copyFromBuffer:host.source
                                             sourceOffset:0
                                                 toBuffer:host.out
                                        destinationOffset:0
                                                     size:3];
     }},
    {"index_31", [](Host& host) { [host.encoder setBuffer:host.out offset:0 atIndex:31]; }},
    {"empty_buffer", [](Host& host) { host.bind(host.allocate(0), host.out); }},
    {"oversized_buffer", [](Host& host) { first_word(host.allocate(65 << 20)) = 1; }},
    {"unknown_kernel", [](Host& host) { host.choose("cb_absent"); }},
    {"empty_grid", [](Host& host) { host.dispatch(0); }},
    {"too_many_threads", [](Host& host) { host.dispatch(1, 1024); }},
    {"threads_not_asked_for",
     [](Host& host) {
       host.choose("cb_add", 0);
       host.dispatch(1, 256);
     }},
    {"not_resident",
     [](Host& host) {
       host.bind(host.unwired(128), host.out);
       host.finish();
     }},
    {"set_not_committed",
     [](Host& host) {
       id<MTLBuffer> source = host.unwired(128);
       [host.set addAllocation:source];
       [host.set requestResidency];
       host.bind(source, host.out);
       host.finish();
     }},
    {"set_on_an_old_system",
     [](Host& host) {
       setenv("COLIBRI_STANDIN_MACOS", "14", 1);
       host.new_set();
     }},
    {"beyond_the_working_set",
     [](Host& host) {
       setenv("COLIBRI_STANDIN_WIRED_LIMIT_MB", "1", 1);
       host.allocate(1 << 20);
       host.finish();
     }},
    {"too_long",
     [](Host& host) {
       setenv("COLIBRI_STANDIN_STEP_SECONDS", "0.001", 1);
       host.dispatch(16);
       host.finish();
     }},
    {"two_encoders", [](Host& host) { [host.commands computeCommandEncoder]; }},
    {"commit_while_encoding", [](Host& host) { [host.commands commit]; }},
    {"encoder_never_ended", [](Host&) {}},
    {"encode_after_end",
     [](Host& host) {
       [host.encoder endEncoding];
       host.dispatch();
     }},
    {"commit_twice",
     [](Host& host) {
       host.commit();
       [host.commands commit];
     }},
    {"wait_without_commit", [](Host& host) { [host.commands waitUntilCompleted]; }},
    {"full_queue",
     [](Host& host) {
       for (int i = 0; i < 64; ++i) {
         [[host.queue commandBuffer] commit];
       }
     }},
    {"no_pool", [](Host& host) { std::jthread([&host] { [host.queue commandBuffer]; }); }},
    {"fast_math",
     [](Host& host) {
       host.options.fastMathEnabled = YES;
       host.compile(colibri::gpu::kMetalSource);
     }},
    {"source_outside_the_subset",
     [](Host& host) {
       // As C++ this compiles, so only the checker can refuse it.
       const std::string text = std::string(colibri::gpu::kMetalSource) +
                                "inline uint cb_load(const uint* word) { return *word; }\n";
       CHECK(host.compile(text.c_str()) != nil);
     }},
};

}  // namespace

int main(int argc, char** argv) {
  @autoreleasepool {
    run_case(kCases, argc, argv);
  }
}
