// Buffers' memory, and what a kernel may see of it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace standin {

inline constexpr std::size_t kPageBytes = 16 << 10;  // as on Apple silicon

// Zero-filled pages, mapped twice. The CPU's view is always open, as reader threads fill some slots
// of a buffer while kernels read others. The GPU's view is closed until a dispatch is granted it.
class Allocation {
 public:
  // Null when the system refuses the memory.
  static std::shared_ptr<Allocation> create(std::size_t length);

  // Of all that are alive, in whole pages of a Mac.
  static std::size_t total_bytes();

  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  std::size_t length() const { return length_; }
  std::uint8_t* cpu_view() const { return cpu_view_; }
  std::uint8_t* gpu_view() const { return gpu_view_; }

  // Takes mprotect's flags, and costs nothing if they are already in force.
  void protect_gpu_view(int protection);

  // As a residency set keeps it.
  std::atomic<std::chrono::steady_clock::time_point> wired_until{};
  bool is_wired() const { return std::chrono::steady_clock::now() < wired_until.load(); }
  std::atomic<bool> was_wired = false;

 private:
  Allocation(std::size_t length, void* cpu_view, void* gpu_view);

  std::size_t length_;
  std::uint8_t* cpu_view_;
  std::uint8_t* gpu_view_;
  int protection_;
};

struct Grant {
  std::shared_ptr<Allocation> memory;
  bool writable;
};

// Runs a kernel with only these buffers open to it, and names it if it touches anything else.
// One thread at a time may call this.
void run_confined(const char* kernel, const std::vector<Grant>& grants,
                  const std::function<void()>& run);

}  // namespace standin
