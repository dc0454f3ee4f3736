#include "gpu/mac_memory.h"

#include <mach/mach.h>

namespace colibri::gpu {

std::optional<MacMemory> read_mac_memory() {
  static const host_t host = mach_host_self();  // each call would take another reference
  host_basic_info_data_t machine{};
  vm_statistics64_data_t pages{};
  vm_size_t page_bytes = 0;
  mach_msg_type_number_t machine_words = HOST_BASIC_INFO_COUNT;
  mach_msg_type_number_t pages_words = HOST_VM_INFO64_COUNT;
  if (host_info(host, HOST_BASIC_INFO, reinterpret_cast<host_info_t>(&machine), &machine_words) !=
          KERN_SUCCESS ||
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages),
                        &pages_words) != KERN_SUCCESS ||
      host_page_size(host, &page_bytes) != KERN_SUCCESS) {
    return std::nullopt;
  }
  const auto bytes = [&](natural_t count) { return static_cast<Index>(count * page_bytes); };
  return MacMemory{.total = static_cast<Index>(machine.max_mem),
                   .anonymous = bytes(pages.internal_page_count),
                   .purgeable = bytes(pages.purgeable_count),
                   .wired = bytes(pages.wire_count),
                   .compressor = bytes(pages.compressor_page_count)};
}

}  // namespace colibri::gpu
