#include "gpu/vulkan/cache_file.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "gpu/vulkan/shaders.h"

namespace colibri::gpu::vulkan {
namespace {

std::uint64_t hash_after(std::uint64_t before, const void* bytes, std::size_t size) {
  return 31 * before + std::hash<std::string_view>{}({static_cast<const char*>(bytes), size});
}

}  // namespace

// One file for each model of GPU, so that an update replaces it and leaves nothing behind.
CacheFile::CacheFile(const std::filesystem::path& folder, const Adapter& gpu)
    : path_(folder / concat("vulkan-", std::hex, gpu.properties.vendorID, "-",
                            gpu.properties.deviceID, ".bin")),
      origin_(hash_after(gpu.properties.driverVersion, gpu.properties.pipelineCacheUUID,
                         VK_UUID_SIZE)) {
  for (const Shader& shader : shaders()) {
    origin_ = hash_after(origin_, shader.words.data(), shader.words.size_bytes());
  }
}

std::string CacheFile::read() const {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path_, error)) {
    return "";
  }
  std::ifstream file(path_, std::ios::binary);
  std::uint64_t expected = 0;
  file.read(reinterpret_cast<char*>(&expected), sizeof expected);
  const std::string content = concat(file.rdbuf());
  return checksum(content) == expected ? content : "";
}

// No fsync: what a power cut leaves fails the checksum.
void CacheFile::write(const std::string& content) const {
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  const std::filesystem::path partial = concat(path_.string(), ".", getpid(), ".partial");
  std::ofstream file(partial, std::ios::binary);
  const std::uint64_t sum = checksum(content);
  file.write(reinterpret_cast<const char*>(&sum), sizeof sum) << content;
  file.close();
  if (file) {
    std::filesystem::rename(partial, path_, error);
  }
  std::filesystem::remove(partial, error);
}

std::uint64_t CacheFile::checksum(std::string_view content) const {
  return hash_after(origin_, content.data(), content.size());
}

}  // namespace colibri::gpu::vulkan
