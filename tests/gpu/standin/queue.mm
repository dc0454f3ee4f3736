// Queues and command buffers. Work runs as late as Metal may run it: when someone waits for it.
#include <deque>
#include <mutex>
#include <vector>

#include "misuse.h"
#include "objects.h"

using standin::expect;

namespace {

// There is one GPU. This guards the queues, and is held while their work runs.
std::recursive_mutex gpu;

CFTimeInterval gpu_clock = 0;  // It moves only with the work, so that every run times alike.

// With COLIBRI_STANDIN_FAIL_AFTER=N, true for the Nth commit since a commit first saw that value.
bool this_commit_fails() {
  static long chosen = 0;
  static long commits = 0;
  const long wanted = standin::setting("COLIBRI_STANDIN_FAIL_AFTER");
  if (wanted != chosen) {
    chosen = wanted;
    commits = 0;
  }
  return ++commits == chosen;
}

}  // namespace

@interface StandinQueue ()
- (void)enqueue:(StandinCommandBuffer*)commands;
- (void)runOldest;
- (void)freePlace;
@end

@interface StandinCommandBuffer ()
- (instancetype)initWithQueue:(StandinQueue*)queue;
- (void)run;
@end

@implementation StandinQueue {
  NSUInteger _freePlaces;
  std::deque<StandinCommandBuffer*> _committed;
}

- (instancetype)initWithCapacity:(NSUInteger)capacity {
  self = [super init];
  _freePlaces = capacity;
  return self;
}

- (id<MTLCommandBuffer>)commandBuffer {
  const std::lock_guard lock(gpu);
  expect(_freePlaces > 0, "the queue is full of unfinished command buffers, so Metal would block");
  --_freePlaces;
  return [[StandinCommandBuffer alloc] initWithQueue:self];
}

- (void)enqueue:(StandinCommandBuffer*)commands {
  _committed.push_back(commands);
}

- (void)runOldest {
  StandinCommandBuffer* oldest = _committed.front();
  _committed.pop_front();
  [oldest run];
  [self freePlace];
}

- (void)freePlace {
  const std::lock_guard lock(gpu);
  ++_freePlaces;
}

@end

@implementation StandinCommandBuffer {
  StandinQueue* _queue;
  std::vector<standin::Command> _commands;
  bool _encoding;
  bool _doomed;
}

@synthesize status = _status;
@synthesize error = _error;
@synthesize GPUStartTime = _startTime;
@synthesize GPUEndTime = _endTime;

- (instancetype)initWithQueue:(StandinQueue*)queue {
  self = [super init];
  _queue = queue;
  return self;
}

- (void)dealloc {
  if (_status == MTLCommandBufferStatusNotEnqueued) {
    [_queue freePlace];
  }
}

- (void)encoderWillBegin {
  expect(_status == MTLCommandBufferStatusNotEnqueued, "an encoder was opened after commit");
  expect(!_encoding, "a second encoder was opened before the first had ended");
  _encoding = true;
}

- (id<MTLBlitCommandEncoder>)blitCommandEncoder {
  [self encoderWillBegin];
  return [[StandinBlitEncoder alloc] initWithCommandBuffer:self];
}

- (id<MTLComputeCommandEncoder>)computeCommandEncoder {
  [self encoderWillBegin];
  return [[StandinComputeEncoder alloc] initWithCommandBuffer:self];
}

- (void)record:(standin::Command)command {
  _commands.push_back(std::move(command));
}

- (void)encoderDidEnd {
  _encoding = false;
}

- (void)commit {
  const std::lock_guard lock(gpu);
  expect(_status == MTLCommandBufferStatusNotEnqueued, "a command buffer was committed twice");
  expect(!_encoding, "a command buffer was committed before endEncoding");
  _status = MTLCommandBufferStatusCommitted;
  _doomed = this_commit_fails();
  [_queue enqueue:self];
}

- (void)waitUntilCompleted {
  const std::lock_guard lock(gpu);
  expect(_status != MTLCommandBufferStatusNotEnqueued,
         "waiting for a command buffer that was never committed would never end");
  while (_status == MTLCommandBufferStatusCommitted) {
    [_queue runOldest];
  }
}

- (void)failWith:(MTLCommandBufferError)code because:(const char*)text {
  @autoreleasepool {
    _error = [StandinError errorWithText:text code:code];
  }
}

- (void)run {
  _startTime = gpu_clock;
  if (standin::Allocation::total_bytes() > standin::working_set_bytes()) {
    [self failWith:MTLCommandBufferErrorOutOfMemory
           because:"Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"];
    _commands.clear();
  } else if (_doomed) {
    [self failWith:MTLCommandBufferErrorInternal
           because:"fault injected by COLIBRI_STANDIN_FAIL_AFTER"];
    _commands.resize(_commands.size() / 2);
  }
  for (const standin::Command& command : _commands) {
    if (gpu_clock - _startTime > standin::setting("COLIBRI_STANDIN_KILL_SECONDS", 0.5)) {
      [self failWith:MTLCommandBufferErrorInternal
             because:"Impacting Interactivity "
                     "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"];
      break;
    }
    gpu_clock += command();
  }
  _commands.clear();
  _endTime = gpu_clock;
  _status = _error != nil ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
}

@end
