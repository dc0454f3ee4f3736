// The part of Mach that the host uses. The compile for macOS takes Apple's own header instead.
#pragma once

#include <stdint.h>

typedef unsigned natural_t;
typedef natural_t host_t;
typedef natural_t mach_msg_type_number_t;
typedef uintptr_t vm_size_t;
typedef int* host_info_t;
typedef int* host_info64_t;

struct host_basic_info_data_t {
  uint64_t max_mem;
};

struct vm_statistics64_data_t {
  natural_t wire_count, purgeable_count, compressor_page_count, internal_page_count;
};

enum { KERN_SUCCESS = 0, KERN_FAILURE = 5, HOST_BASIC_INFO = 1, HOST_VM_INFO64 = 4 };
enum : natural_t { HOST_BASIC_INFO_COUNT = 2, HOST_VM_INFO64_COUNT = 4 };

extern "C" {
host_t mach_host_self();
int host_info(host_t host, int flavor, host_info_t info, mach_msg_type_number_t* count);
int host_statistics64(host_t host, int flavor, host_info64_t info, mach_msg_type_number_t* count);
int host_page_size(host_t host, vm_size_t* bytes);
}
