// Flushing denormals, as the canonical arithmetic requires, and pausing in a spin loop.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace colibri::cpu {

#if defined(__x86_64__)

inline constexpr std::uint64_t kFlushBits = 0x8040;  // of results, and of arguments
inline std::uint64_t float_mode() {
  return _mm_getcsr();
}
inline void set_float_mode(std::uint64_t mode) {
  _mm_setcsr(static_cast<unsigned>(mode));
}
inline void spin_pause() {
  _mm_pause();
}

#elif defined(__aarch64__)

inline constexpr std::uint64_t kFlushBits = 1 << 24;
inline std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode));
}
inline void spin_pause() {
  asm volatile("isb");  // `yield` does not pause a core that has only one thread
}

#else
#error "colibri runs on x86-64 and arm64"
#endif

// Restores the thread's mode afterwards: the thread may be the user's.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
  ~FlushDenormals() { set_float_mode(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace colibri::cpu
