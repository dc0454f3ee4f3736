// The classes behind Metal's protocols, as far as they need to know each other.
#pragma once

#import <Metal/Metal.h>

#include <functional>
#include <memory>
#include <string>

#include "../emulator/emulator.h"
#include "memory.h"

namespace standin {

// Lower than any Mac's, to catch a host that assumes the usual 1024.
inline constexpr NSUInteger kMaxThreadsPerGroup = 384;

// What an encoder records. It owns the memory that Metal would retain for it.
using Command = std::function<void()>;

// Whether the environment variable is 1.
bool is_switched_on(const char* variable);

}  // namespace standin

@interface StandinError : NSError
+ (instancetype)errorWithText:(const std::string&)text;
@end

@interface StandinBuffer : NSObject <MTLBuffer> {
 @public
  std::shared_ptr<standin::Allocation> memory;
}
@end

@interface StandinLibrary : NSObject <MTLLibrary> {
 @public
  const emulator::KernelTable* table;
}
@end

@interface StandinFunction : NSObject <MTLFunction> {
 @public
  const emulator::KernelInfo* kernel;
}
@end

@interface StandinPipeline : NSObject <MTLComputePipelineState> {
 @public
  const emulator::KernelInfo* kernel;
}
@end

@interface StandinQueue : NSObject <MTLCommandQueue>
- (instancetype)initWithCapacity:(NSUInteger)capacity;
@end

@interface StandinCommandBuffer : NSObject <MTLCommandBuffer>
- (void)record:(standin::Command)command;
- (void)encoderDidEnd;
@end

@interface StandinEncoder : NSObject <MTLCommandEncoder>
- (instancetype)initWithCommandBuffer:(StandinCommandBuffer*)commands;
@end

@interface StandinBlitEncoder : StandinEncoder <MTLBlitCommandEncoder>
@end

@interface StandinComputeEncoder : StandinEncoder <MTLComputeCommandEncoder>
@end
