#include "machine.h"

#include <unistd.h>

#include <cstdlib>

#include "memory.h"
#include "system/mach/mach.h"

namespace standin {

double setting(const char* variable, double otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atof(text) : otherwise;
}

std::uint64_t played_memory_bytes() {
  return setting("COLIBRI_STANDIN_MEMORY_GB") * (1 << 30);
}

std::uint64_t working_set_bytes() {
  const std::uint64_t played = played_memory_bytes();
  const std::uint64_t all = played != 0 ? played : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return setting("COLIBRI_STANDIN_WIRED_LIMIT_MB", (all >> 20) * 3 / 4) * (1 << 20);
}

}  // namespace standin

host_t mach_host_self() {
  return 1;
}

int host_info(host_t, int, host_info_t info, mach_msg_type_number_t*) {
  reinterpret_cast<host_basic_info_data_t*>(info)->max_mem = standin::played_memory_bytes();
  return standin::played_memory_bytes() != 0 ? KERN_SUCCESS : KERN_FAILURE;
}

int host_statistics64(host_t, int, host_info64_t info, mach_msg_type_number_t*) {
  constexpr natural_t kGiB = (1 << 30) / standin::kPageBytes;
  const auto ours =
      static_cast<natural_t>(standin::Allocation::total_bytes() / standin::kPageBytes);
  *reinterpret_cast<vm_statistics64_data_t*>(info) = {.wire_count = 2 * kGiB,
                                                      .purgeable_count = kGiB,
                                                      .compressor_page_count = kGiB,
                                                      .internal_page_count = 4 * kGiB + ours};
  return KERN_SUCCESS;
}

int host_page_size(host_t, vm_size_t* bytes) {
  *bytes = standin::kPageBytes;
  return KERN_SUCCESS;
}
