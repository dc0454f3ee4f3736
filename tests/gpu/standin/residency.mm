// Residency sets. One keeps its buffers alive, and wires them for a while after each request.
#include <atomic>
#include <map>

#include "misuse.h"
#include "objects.h"

namespace {

using Members = std::map<standin::Allocation*, StandinBuffer*>;

// Apple's sets are not safe for two threads at once.
class SoleUse {
 public:
  explicit SoleUse(std::atomic<bool>& busy) : busy_(busy) {
    standin::expect(!busy.exchange(true), "two threads used a residency set at once");
  }
  ~SoleUse() { busy_ = false; }

 private:
  std::atomic<bool>& busy_;
};

}  // namespace

@implementation MTLResidencySetDescriptor
@end

@implementation StandinResidencySet {
  Members _staged;
  Members _committed;
  std::atomic<bool> _busy;
}

- (void)addAllocation:(id<MTLAllocation>)allocation {
  const SoleUse use(_busy);
  auto* buffer = static_cast<StandinBuffer*>(allocation);
  _staged[buffer->memory.get()] = buffer;
}

- (void)removeAllocation:(id<MTLAllocation>)allocation {
  const SoleUse use(_busy);
  _staged.erase(static_cast<StandinBuffer*>(allocation)->memory.get());
}

- (void)commit {
  const SoleUse use(_busy);
  _committed = _staged;
}

- (void)requestResidency {
  const SoleUse use(_busy);
  const std::chrono::duration<double> span(standin::setting("COLIBRI_STANDIN_UNWIRE_SECONDS", 1));
  const auto until = std::chrono::steady_clock::now() +
                     std::chrono::duration_cast<std::chrono::steady_clock::duration>(span);
  for (const auto& member : _committed) {
    member.first->wired_until = until;
    member.first->was_wired = true;
  }
}

- (void)endResidency {
  const SoleUse use(_busy);
  for (const auto& member : _committed) {
    member.first->wired_until = std::chrono::steady_clock::time_point{};
  }
}

@end
