// Stacks, and a switch between them. swapcontext would make a system call each time.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>

#ifndef __x86_64__
#error "the emulator's fibers need x86-64"
#endif

// Suspends the caller into `*save`, and resumes `load`.
extern "C" __attribute__((visibility("hidden"))) void colibri_switch_fiber(void** save, void* load);

// Suspends the caller into `*save`, and calls `entry`, which must not return, on an empty stack.
extern "C" __attribute__((visibility("hidden"))) void colibri_start_fiber(void** save, void* top,
                                                                          void (*entry)());

asm(R"(
  .pushsection .text
  .macro colibri_suspend
    .irp saved, rbp, rbx, r12, r13, r14, r15
      push %\saved
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
  .endm

  .p2align 4
colibri_switch_fiber:
  colibri_suspend
  .irp saved, r15, r14, r13, r12, rbx, rbp
    pop %\saved
  .endr
  ret

  .p2align 4
colibri_start_fiber:
  colibri_suspend
  xor %ebp, %ebp  # no frame and no return address, so that a stack trace ends here
  push %rbp
  jmp *%rdx
  .popsection
)");

namespace emulator {

// Returns the top of a stack that lasts as long as the process, with a guard below it.
inline void* allocate_stack(std::size_t number) {
  constexpr std::size_t kBytes = 256 << 10;  // room for a sanitizer to write its report
  constexpr std::size_t kGuardBytes = 16 << 10;
  void* base = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED || mprotect(base, kGuardBytes, PROT_NONE) != 0) {
    std::perror("emulator: cannot map a stack");
    std::abort();
  }
  // Tops at one offset in their pages would all compete for the same few cache lines.
  const std::size_t stagger = number % 64 * 320;
  return static_cast<char*>(base) + kBytes - stagger;
}

}  // namespace emulator
