// Which launches may run side by side.
#pragma once

#include "gpu/device.h"

namespace colibri::gpu {

// The buffers that launches have used since the last one that waited, that one included.
class Hazards {
 public:
  // Returns whether the launch is independent of those. If not, it is the one that waited.
  bool admit(const Launch& launch, const std::vector<bool>& written) {
    std::vector<std::pair<const Buffer*, bool>> uses;  // and whether each is written
    for (std::size_t i = 0; i < written.size(); ++i) {
      uses.emplace_back(launch.bindings[i].buffer.get(), written[i]);
    }
    for (const auto& buffer : launch.indirect) {
      uses.emplace_back(buffer.get(), launch.writes_indirect);
    }
    bool independent = !used_.empty();
    for (const auto& [buffer, writes] : uses) {
      independent &= !(writes ? used_ : written_).contains(buffer);
    }
    if (!independent) {
      used_.clear();
      written_.clear();
    }
    for (const auto& [buffer, writes] : uses) {
      used_.insert(buffer);
      if (writes) {
        written_.insert(buffer);
      }
    }
    return independent;
  }

 private:
  std::set<const Buffer*> used_;
  std::set<const Buffer*> written_;
};

}  // namespace colibri::gpu
