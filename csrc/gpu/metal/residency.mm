#include "gpu/metal/residency.h"

#include <utility>

namespace colibri::gpu::metal {
namespace {

id make_residency_set([[maybe_unused]] id<MTLDevice> device) {
#if __has_include(<Metal/MTLResidencySet.h>)
  if (@available(macOS 15.0, *)) {
    // The GPU of a virtual machine may lack them on any system.
    if ([device respondsToSelector:@selector(newResidencySetWithDescriptor:error:)]) {
      return [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:nullptr];
    }
  }
#endif
  return nil;
}

}  // namespace

Residency::Residency(id<MTLDevice> device, Clock::duration beat, Clock::duration patience)
    : beat_(beat), patience_(patience), set_(make_residency_set(device)) {
  if (is_supported()) {
    keeper_ = std::thread(&Residency::keep_alive, this);
  }
}

Residency::~Residency() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  woken_.notify_one();
  if (keeper_.joinable()) {
    keeper_.join();
  }
  @autoreleasepool {
    set_ = nil;
  }
}

void Residency::add(id<MTLBuffer> buffer) {
  const std::lock_guard lock(mutex_);
  apply(Change::kAdd, buffer);
  has_additions_ = true;
}

void Residency::remove(id<MTLBuffer> buffer) {
  const std::lock_guard lock(mutex_);
  apply(Change::kRemove, buffer);
}

void Residency::note_work() {
  const std::lock_guard lock(mutex_);
  last_work_ = Clock::now();
  if (std::exchange(has_additions_, false) || !is_held_) {
    apply(Change::kRequest);
    is_held_ = true;
    woken_.notify_one();
  }
}

void Residency::apply([[maybe_unused]] Change change, [[maybe_unused]] id<MTLBuffer> buffer) {
#if __has_include(<Metal/MTLResidencySet.h>)
  if (@available(macOS 15.0, *)) {
    @autoreleasepool {
      id<MTLResidencySet> set = set_;
      if (set == nil) {
        return;
      }
      switch (change) {
        case Change::kAdd:
          [set addAllocation:buffer];
          break;
        case Change::kRemove:
          [set removeAllocation:buffer];
          [set commit];  // at once, or the set would keep the memory
          break;
        case Change::kRequest:
          [set commit];
          [set requestResidency];
          break;
        case Change::kEnd:
          [set endResidency];
          break;
      }
    }
  }
#endif
}

void Residency::keep_alive() {
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    woken_.wait(lock, [&] { return is_held_ || is_closing_; });
    woken_.wait_for(lock, beat_, [&] { return is_closing_; });
    is_held_ = !is_closing_ && Clock::now() - last_work_ < patience_;
    apply(is_held_ ? Change::kRequest : Change::kEnd);
  }
}

}  // namespace colibri::gpu::metal
