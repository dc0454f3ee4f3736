// The classes behind Metal's protocols, as far as they need to know each other.
#pragma once

#import <Metal/Metal.h>

#include <functional>
#include <memory>
#include <string>

#include "../emulator/emulator.h"
#include "machine.h"
#include "memory.h"

namespace standin {

// What a kernel gets that does not ask for more. On a Mac that falls as its registers rise.
inline constexpr NSUInteger kUnaskedThreads = 128;
// Lower than any Mac's, to catch a host that assumes the usual 1024.
inline constexpr NSUInteger kMostThreads = 384;

// What an encoder records. It owns the memory that Metal would retain for it, and returns how long
// the GPU took.
using Command = std::function<double()>;

inline bool has_residency_sets() {
  return setting("COLIBRI_STANDIN_MACOS", 15) >= 15;
}

}  // namespace standin

@interface StandinError : NSError
+ (instancetype)errorWithText:(const std::string&)text code:(NSInteger)code;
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
  NSUInteger threads;
}
@end

@interface StandinResidencySet : NSObject <MTLResidencySet>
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
