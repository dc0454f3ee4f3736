#include "memory.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "machine.h"
#include "misuse.h"

namespace standin {
namespace {

constexpr std::size_t kHollowBytes = 64 << 20;  // of the pages that hollow buffers share

std::atomic<std::size_t> allocated_bytes = 0;

thread_local const char* running_kernel = nullptr;
struct sigaction outer_fault_action;

std::size_t whole_pages(std::size_t length) {
  return (length + kPageBytes - 1) / kPageBytes * kPageBytes;
}

// Returning repeats the access, which then meets the outer handler, such as a sanitizer's.
void explain_fault(int) {
  if (running_kernel != nullptr) {
    std::fprintf(stderr,
                 "Metal stand-in: %s touched memory that is not its own: a buffer neither bound "
                 "nor passed to useResource:, a read-only one, or one past its end\n",
                 running_kernel);
  }
  sigaction(SIGSEGV, &outer_fault_action, nullptr);
}

// Successive dispatches share most of their buffers, so only the difference is paid for.
void open_only(const std::vector<Grant>& grants) {
  // Never destroyed: a static object of the host may still wait for work as the process exits.
  static auto& open = *new std::vector<std::weak_ptr<Allocation>>;
  std::unordered_map<Allocation*, int> wanted;
  for (const Grant& grant : grants) {
    wanted[grant.memory.get()] |= grant.writable ? PROT_READ | PROT_WRITE : PROT_READ;
  }
  for (const auto& entry : open) {
    const std::shared_ptr<Allocation> memory = entry.lock();
    if (memory && !wanted.contains(memory.get())) {
      memory->protect_gpu_view(PROT_NONE);
    }
  }
  open.clear();
  for (const Grant& grant : grants) {
    grant.memory->protect_gpu_view(wanted[grant.memory.get()]);
    open.push_back(grant.memory);
  }
}

// The same few pages again and again.
void* map_hollow(std::size_t size) {
  static const int pages = memfd_create("hollow", MFD_CLOEXEC);
  void* view = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(view != MAP_FAILED && ftruncate(pages, kHollowBytes) == 0, "no room for a hollow buffer");
  for (std::size_t done = 0; done < size; done += kHollowBytes) {
    const void* part = mmap(static_cast<char*>(view) + done, std::min(kHollowBytes, size - done),
                            PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages, 0);
    expect(part != MAP_FAILED, "could not map a hollow buffer: ", std::strerror(errno));
  }
  return view;
}

}  // namespace

std::shared_ptr<Allocation> Allocation::create(std::size_t length) {
  const std::size_t size = whole_pages(length);
  if (size >= kHollowBytes / 8 && setting("COLIBRI_STANDIN_HOLLOW")) {
    constexpr int kUnused = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* gpu_view = mmap(nullptr, size + kPageBytes, PROT_NONE, kUnused, -1, 0);
    return std::shared_ptr<Allocation>(new Allocation(length, map_hollow(size), gpu_view));
  }
  void* cpu_view = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (cpu_view == MAP_FAILED) {
    return nullptr;
  }
  // The page after the GPU's view stays closed for good.
  void* gpu_view = mmap(nullptr, size + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (gpu_view == MAP_FAILED) {
    munmap(cpu_view, size);
    return nullptr;
  }
  std::shared_ptr<Allocation> memory(new Allocation(length, cpu_view, gpu_view));
  // With an old size of 0, mremap maps the same pages again, and needs no descriptor.
  if (mremap(cpu_view, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, gpu_view) == MAP_FAILED) {
    return nullptr;
  }
  memory->protect_gpu_view(PROT_NONE);
  return memory;
}

std::size_t Allocation::total_bytes() {
  return allocated_bytes;
}

Allocation::Allocation(std::size_t length, void* cpu_view, void* gpu_view)
    : length_(length),
      cpu_view_(static_cast<std::uint8_t*>(cpu_view)),
      gpu_view_(static_cast<std::uint8_t*>(gpu_view)),
      protection_(PROT_READ | PROT_WRITE) {
  allocated_bytes += whole_pages(length);
  ASAN_POISON_MEMORY_REGION(cpu_view_ + length, whole_pages(length) - length);
  ASAN_POISON_MEMORY_REGION(gpu_view_ + length, whole_pages(length) - length);
}

Allocation::~Allocation() {
  const std::size_t size = whole_pages(length_);
  ASAN_UNPOISON_MEMORY_REGION(cpu_view_ + length_, size - length_);
  ASAN_UNPOISON_MEMORY_REGION(gpu_view_ + length_, size - length_);
  munmap(cpu_view_, size);
  munmap(gpu_view_, size + kPageBytes);
  allocated_bytes -= size;
}

void Allocation::protect_gpu_view(int protection) {
  if (protection != protection_ && mprotect(gpu_view_, whole_pages(length_), protection) != 0) {
    misuse("could not protect a buffer: ", std::strerror(errno));
  }
  protection_ = protection;
}

void run_confined(const char* kernel, const std::vector<Grant>& grants,
                  const std::function<void()>& run) {
  open_only(grants);
  struct sigaction action = {};
  action.sa_handler = explain_fault;
  action.sa_flags = SA_ONSTACK;
  sigaction(SIGSEGV, &action, &outer_fault_action);
  running_kernel = kernel;
  run();
  running_kernel = nullptr;
  sigaction(SIGSEGV, &outer_fault_action, nullptr);
}

}  // namespace standin
