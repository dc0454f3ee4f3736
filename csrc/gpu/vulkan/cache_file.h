// Keeps a driver's compiled pipelines from one run to the next. Without it, a run only starts
// later.
#pragma once

#include <filesystem>

#include "gpu/vulkan/adapter.h"

namespace colibri::gpu::vulkan {

class CacheFile {
 public:
  CacheFile(const std::filesystem::path& folder, const Adapter& gpu);

  // Empty if the file is missing, damaged, or from another driver or other kernels. Drivers trust
  // these bytes, and may crash on wrong ones.
  std::string read() const;

  // All or nothing, and silent about a failure.
  void write(const std::string& content) const;

 private:
  std::uint64_t checksum(std::string_view content) const;

  std::filesystem::path path_;
  std::uint64_t origin_;  // a hash of the driver's version and of the kernels
};

}  // namespace colibri::gpu::vulkan
