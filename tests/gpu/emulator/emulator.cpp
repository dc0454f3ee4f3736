// One threadgroup runs at a time, and its threads take turns. A thread runs to its next stop (a
// shuffle, a barrier or its end) and hands over to the next lane. A simdgroup goes round until it
// meets a barrier or ends, and only then does the next one start: so where a barrier is missing,
// a thread reads poison.
#include "emulator.h"

#include <cstring>
#include <mutex>
#include <string>

#include "../../../csrc/cpu/float_mode.h"
#include "fiber.h"

namespace emulator {
namespace {

enum class StopKind { kShuffle, kBarrier, kEnd };

struct Stop {
  StopKind kind;
  CallSite site;
};

// A turn is a thread's place in the order of running.
struct Group {
  const KernelInfo* kernel;
  void* const* bindings;
  std::uint32_t index;
  std::uint32_t threads;
  bool reversed;
  std::uint32_t turn = 0;
  std::uint32_t started = 0;  // turns below this one have begun
  std::uint32_t round = 0;    // of shuffles
  Stop simdgroup_stop{};      // where this round's first lane stopped
  Stop group_stop{};          // where the first simdgroup stopped
  // Hashes of what the running lane, and this round's first, have passed to `require_uniform`.
  std::uint64_t own_addresses = 0;
  std::uint64_t first_addresses = 0;
  CallSite address_site{};
  std::uint64_t stops = 0;  // in the whole dispatch
};

std::mutex dispatching;  // guards all of the following, and the kernels' threadgroup memory
Group group;
void* dispatcher;              // suspended while a group runs
void* suspended[kMaxThreads];  // by turn
void* stacks[kMaxThreads];
// By lane. One round's values are still being collected while the next round's are offered.
std::uint32_t offered[2][kSimdWidth];

std::uint32_t current_thread() {
  return group.reversed ? group.threads - 1 - group.turn : group.turn;
}

[[noreturn]] void fail(const std::string& problem) {
  std::fprintf(stderr, "emulator: %s: %s\n", group.kernel->name, problem.c_str());
  std::abort();
}

std::string place(CallSite site) {
  return std::string(site.file) + ":" + std::to_string(site.line);
}

std::string describe(const Stop& stop) {
  if (stop.kind == StopKind::kEnd) {
    return "returned";
  }
  const std::string call = stop.kind == StopKind::kShuffle ? "shuffle" : "barrier";
  return "reached the " + call + " at " + place(stop.site);
}

[[noreturn, gnu::noinline]] void fail_divergence(const Stop& earlier, StopKind kind,
                                                 CallSite site) {
  fail("divergence in group " + std::to_string(group.index) + ": thread " +
       std::to_string(current_thread()) + " " + describe({kind, site}) + ", but earlier threads " +
       describe(earlier));
}

[[noreturn, gnu::noinline]] void fail_lane(std::uint32_t lane, CallSite site) {
  fail("the shuffle at " + place(site) + " reads lane " + std::to_string(lane));
}

// The first to arrive says where all the others must stop.
inline void meet(Stop& meeting, bool first, StopKind kind, CallSite site) {
  if (first) {
    meeting = {kind, site};
    return;
  }
  const bool same_line = meeting.kind == kind && meeting.site.line == site.line;
  if (!same_line ||
      (meeting.site.file != site.file && std::strcmp(meeting.site.file, site.file) != 0)) {
    fail_divergence(meeting, kind, site);
  }
}

[[noreturn, gnu::noinline]] void fail_addresses() {
  fail("lanes give simdgroup matrices different addresses, by " + place(group.address_site));
}

inline void compare_addresses(bool first) {
  if (first) {
    group.first_addresses = group.own_addresses;
  } else if (group.own_addresses != group.first_addresses) {
    fail_addresses();
  }
  group.own_addresses = 0;
}

// Passes the turn on. It becomes `group.threads` once every thread has ended.
inline void arrive(StopKind kind, CallSite site) {
  const std::uint32_t turn = group.turn;
  std::uint32_t next = turn + 1;
  meet(group.simdgroup_stop, turn % kSimdWidth == 0, kind, site);
  compare_addresses(turn % kSimdWidth == 0);
  if (next % kSimdWidth == 0) {
    if (kind == StopKind::kShuffle) {
      next -= kSimdWidth;
      ++group.round;
    } else {
      meet(group.group_stop, next == kSimdWidth, kind, site);
      if (kind == StopKind::kBarrier && next == group.threads) {
        next = 0;
      }
    }
  }
  group.turn = next;
  ++group.stops;
}

// The life of a fiber. A thread that ends leaves its stack to the next, if that has yet to begin.
// This frame is abandoned, so it must leave none of the sanitizer's marks behind.
__attribute__((no_sanitize("address"))) void run_threads() {
  do {
    ++group.started;
    group.kernel->entry(group.bindings, {group.index, current_thread()});
    arrive(StopKind::kEnd, {"", 0});
  } while (group.turn == group.started && group.turn < group.threads);
  void* abandoned;
  colibri_switch_fiber(&abandoned,
                       group.turn == group.threads ? dispatcher : suspended[group.turn]);
}

inline void stop_at(StopKind kind, CallSite site) {
  void** self = &suspended[group.turn];
  arrive(kind, site);
  if (group.turn < group.started) {
    colibri_switch_fiber(self, suspended[group.turn]);
  } else {
    colibri_start_fiber(self, stacks[group.turn], run_threads);
  }
}

}  // namespace

std::uint64_t dispatch(const KernelInfo& kernel, void* const bindings[kBufferIndices],
                       std::uint32_t groups, std::uint32_t threads, bool reversed) {
  const std::lock_guard<std::mutex> lock(dispatching);
  group = {&kernel, bindings, 0, threads, reversed};
  if (threads == 0 || threads > kMaxThreads || threads % kSimdWidth != 0) {
    fail("need whole simdgroups, got " + std::to_string(threads) + " threads");
  }
  for (std::uint32_t turn = threads; turn > 0 && stacks[turn - 1] == nullptr; --turn) {
    stacks[turn - 1] = allocate_stack(turn);
  }
  const colibri::cpu::FlushDenormals flush;
  for (std::uint32_t done = 0; done < groups; ++done) {
    group.index = reversed ? groups - 1 - done : done;
    group.turn = 0;
    group.started = 0;
    kernel.poison_threadgroup_memory();
    colibri_start_fiber(&dispatcher, stacks[0], run_threads);
  }
  return group.stops;
}

void threadgroup_barrier(CallSite site) {
  stop_at(StopKind::kBarrier, site);
}

std::uint32_t shuffle(std::uint32_t bits, std::uint32_t source, CallSite site) {
  if (source >= kSimdWidth) {
    fail_lane(source, site);
  }
  std::uint32_t* values = offered[group.round % 2];
  values[current_thread() % kSimdWidth] = bits;
  stop_at(StopKind::kShuffle, site);
  return values[source];
}

void require_uniform(std::uintptr_t address, CallSite site) {
  constexpr std::uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  group.own_addresses = group.own_addresses * kOddMultiplier + address;
  group.address_site = site;
}

std::uint32_t current_round() {
  return group.round;
}

std::uint32_t current_lane() {
  return current_thread() % kSimdWidth;
}

}  // namespace emulator
