// Checks of the real Metal host, through the Device interface, with the kernels of kernels.metal.
#include <unistd.h>

#include <cstring>
#include <thread>

#include "../objects.h"
#include "cases.h"
#include "core/errors.h"
#include "gpu/device.h"
#include "gpu/mac_memory.h"
#include "gpu/metal/pipelines.h"
#include "gpu/metal/shared_buffer.h"
#include "gpu/pacer.h"

namespace {

using namespace colibri;
using namespace colibri::gpu;

template <typename T>
Bytes bytes_of(T& value) {
  return {reinterpret_cast<std::uint8_t*>(&value), sizeof value};
}

template <typename Error, typename Action>
bool throws(const char* words, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return std::strstr(error.what(), words) != nullptr;
  }
  return false;
}

Launch launch(const char* kernel, std::vector<Binding> bindings, std::uint32_t amount) {
  std::uint32_t arguments[] = {1, amount};
  const Bytes bytes = bytes_of(arguments);
  return {kernel, 1, 32, {bytes.begin(), bytes.end()}, std::move(bindings), {}};
}

struct Gpu {
  std::shared_ptr<Device> device = open_metal_device();
  std::shared_ptr<Buffer> a = device->allocate(16);
  std::shared_ptr<Buffer> b = device->allocate(16);

  // to[0] = from[0] + amount
  void add(const std::shared_ptr<Buffer>& from, const std::shared_ptr<Buffer>& to,
           std::uint32_t amount) {
    device->prepare({launch("cb_add", {{from, 0}, {to, 0}}, amount)})->submit();
  }

  template <typename T>
  void put(const std::shared_ptr<Buffer>& buffer, T value, Index offset = 0) {
    device->upload(buffer, offset, bytes_of(value));
  }

  std::uint32_t get(const std::shared_ptr<Buffer>& buffer) {
    std::uint32_t value = 0;
    device->download(buffer, 0, bytes_of(value));
    return value;
  }

  Index count(const char* name) { return device->counters().at(name); }
};

void idle_upload_is_immediate(Gpu& gpu) {
  gpu.put(gpu.a, 7);
  CHECK(gpu.a->host()[0] == 7);
  CHECK(gpu.get(gpu.a) == 7);
  CHECK(gpu.count("command_buffers") == 0 && gpu.count("waits") == 0);
  CHECK(gpu.count("bytes_to_device") == 4 && gpu.count("bytes_from_device") == 4);
}

void uploads_keep_their_place(Gpu& gpu) {
  const auto c = gpu.device->allocate(4);
  gpu.put(gpu.a, 10);
  gpu.add(gpu.a, gpu.b, 1);
  gpu.put(gpu.a, 99);
  gpu.put(gpu.a, 20);
  gpu.add(gpu.a, c, 2);
  gpu.put(gpu.a, 30);
  CHECK(gpu.count("command_buffers") == 2 && gpu.count("waits") == 0);
  CHECK(gpu.get(gpu.a) == 30 && gpu.get(gpu.b) == 11 && gpu.get(c) == 22);
  CHECK(gpu.count("command_buffers") == 3 && gpu.count("waits") == 1);
}

void odd_uploads_keep_their_place(Gpu& gpu) {
  gpu.add(gpu.a, gpu.b, 1);
  gpu.put(gpu.a, 5);
  gpu.put(gpu.a, std::uint8_t{1}, 1);
  CHECK(gpu.get(gpu.a) == 256 + 5 && gpu.get(gpu.b) == 1);
}

void a_token_waits_once(Gpu& gpu) {
  for (int i = 0; i < 280; ++i) {
    gpu.add(gpu.a, gpu.a, 1);
  }
  CHECK(gpu.get(gpu.a) == 280);
  CHECK(gpu.count("command_buffers") == 280 && gpu.count("waits") == 1);
  CHECK(gpu.count("gpu_busy_ns") > 0);
}

void the_queue_never_overflows(Gpu& gpu) {
  for (int i = 0; i < 1200; ++i) {
    gpu.add(gpu.a, gpu.a, 1);
  }
  CHECK(gpu.get(gpu.a) == 1200 && gpu.count("waits") == 3);
}

void dropped_buffers_outlive_their_work(Gpu& gpu) {
  const Index free = gpu.device->memory_limits().free;
  {
    const auto expert = gpu.device->allocate(4);
    gpu.put(expert, 40);
    gpu.put(gpu.a, expert->address());
    Launch gather = launch("cb_read_through", {{gpu.a, 0}, {gpu.b, 0}}, 2);
    gather.indirect = {expert};
    const auto commands = gpu.device->prepare({gather});
    commands->submit();
    commands->submit();
  }
  CHECK(gpu.device->memory_limits().free < free);
  CHECK(gpu.get(gpu.b) == 42);
  CHECK(gpu.device->memory_limits().free == free);
}

void another_thread_fills_and_releases(Gpu& gpu) {
  int ends[2];
  CHECK(pipe(ends) == 0 && write(ends[1], "*", 1) == 1);
  gpu.add(gpu.a, gpu.b, 1);  // leaves `a` read-only to the GPU
  gpu.device->wait();
  std::jthread([&] { CHECK(read(ends[0], gpu.a->host(), 1) == 1); }).join();
  gpu.add(gpu.a, gpu.b, 0);
  CHECK(gpu.get(gpu.b) == '*');
  const Index free = gpu.device->memory_limits().free;
  std::jthread([&] { gpu.a.reset(); }).join();
  CHECK(gpu.device->memory_limits().free > free);
}

void a_fault_is_found_and_sticks(Gpu& gpu) {
  const Launch increment = launch("cb_add", {{gpu.a, 0}, {gpu.a, 0}}, 1);
  const auto commands = gpu.device->prepare({increment, increment});
  commands->submit();
  setenv("COLIBRI_STANDIN_FAIL_AFTER", "2", 1);
  for (int i = 0; i < 3; ++i) {
    commands->submit();
  }
  const char* cause = "fault injected";
  CHECK(throws<DeviceError>(cause, [&] { gpu.device->wait(); }));
  CHECK(gpu.a->host()[0] ==
        5);  // the third of four command buffers stopped, and the last did nothing
  CHECK(throws<DeviceError>(cause, [&] { gpu.device->wait(); }));
  CHECK(throws<DeviceError>(cause, [&] { commands->submit(); }));
  CHECK(throws<DeviceError>(cause, [&] { gpu.put(gpu.a, 1); }));
  CHECK(throws<DeviceError>(cause, [&] { gpu.get(gpu.a); }));
  CHECK(throws<DeviceError>(cause, [&] { gpu.device->allocate(4); }));
  CHECK(throws<DeviceError>(cause, [&] { gpu.device->prepare({increment}); }));
  Gpu fresh;
  fresh.add(fresh.a, fresh.b, 3);
  CHECK(fresh.get(fresh.b) == 3);
}

void limits_are_errors(Gpu& gpu) {
  const Index largest = gpu.device->memory_limits().largest_buffer;
  CHECK(gpu.device->allocate(0)->size() == 0);
  CHECK(gpu.device->allocate(largest)->host()[largest - 1] == 0);
  CHECK(throws<ComputeError>("at most", [&] { gpu.device->allocate(largest + 1); }));
  Launch wide = launch("cb_add", {{gpu.a, 0}, {gpu.b, 0}}, 0);
  wide.threads = 512;
  CHECK(throws<DeviceError>("allows it 256", [&] { gpu.device->prepare({wide}); }));
  CHECK(throws<DeviceError>("cb_lost", [&] { gpu.device->prepare({launch("cb_lost", {}, 0)}); }));
  CHECK(throws<InputError>("Metal backend", [&] { gpu.put(std::make_shared<Buffer>(4), 1); }));

  std::vector<std::shared_ptr<Buffer>> untouched;
  while (gpu.device->memory_limits().free >= largest) {
    untouched.push_back(gpu.device->allocate(largest));
  }
  CHECK(throws<ComputeError>("left of what", [&] { gpu.device->allocate(largest); }));
}

void starting_is_reported(Gpu& gpu) {
  CHECK(gpu.device->description() == "Metal (emulated on the CPU)");
  CHECK(compile_metal_kernels().size() == 5 && compile_metal_kernels()[0] == "cb_add");
  setenv("COLIBRI_STANDIN_NO_DEVICE", "1", 1);
  CHECK(throws<DeviceError>("no Metal device", open_metal_device));
  CHECK(throws<DeviceError>("no Metal device", compile_metal_kernels));
}

void groups_can_be_reversed(Gpu& gpu) {
  Launch race = launch("cb_last_group", {{gpu.a, 0}}, 1);
  race.groups = 3;
  const auto commands = gpu.device->prepare({race});
  commands->submit();
  CHECK(gpu.get(gpu.a) == 3);
  setenv("COLIBRI_EMULATOR_REVERSED", "1", 1);
  commands->submit();
  CHECK(gpu.get(gpu.a) == 1);
}

void groups_of_256_run(Gpu& gpu) {
  Launch wide = launch("cb_add", {{gpu.a, 0}, {gpu.b, 0}}, 3);
  wide.threads = 256;
  gpu.device->prepare({wide})->submit();
  CHECK(gpu.get(gpu.b) == 3);
}

bool is_wired(const Buffer& buffer) {
  @autoreleasepool {
    return static_cast<StandinBuffer*>(metal::SharedBuffer::from(buffer).handle())
        ->memory->is_wired();
  }
}

template <typename Condition>
bool comes_true(const Condition& condition) {
  for (int tries = 0; tries < 1000 && !condition(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return condition();
}

void buffers_stay_wired_through_a_pause(Gpu& gpu) {
  const auto unused = gpu.device->allocate(16);
  gpu.add(gpu.a, gpu.b, 1);
  gpu.device->wait();
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  CHECK(comes_true([&] { return is_wired(*gpu.a) && is_wired(*unused); }));
}

void an_idle_model_gives_its_memory_back(Gpu&) {
  using std::chrono::milliseconds;
  setenv("COLIBRI_STANDIN_UNWIRE_SECONDS", "1000", 1);
  @autoreleasepool {
    id<MTLDevice> device = metal::system_device();
    const auto residency =
        std::make_shared<metal::Residency>(device, milliseconds(5), milliseconds(300));
    const metal::SharedBuffer buffer(device, 16, residency);
    for (int turn = 0; turn < 2; ++turn) {
      residency->note_work();
      CHECK(is_wired(buffer));
      CHECK(comes_true([&] { return !is_wired(buffer); }));
    }
  }
}

void an_older_system_has_no_sets(Gpu& gpu) {
  CHECK(gpu.device->facts().at("residency sets") == "yes");
  setenv("COLIBRI_STANDIN_MACOS", "13", 1);
  Gpu old;
  old.add(old.a, old.b, 3);
  CHECK(old.get(old.b) == 3 && !is_wired(*old.a));
  CHECK(old.device->facts().at("residency sets") == "no");
}

void the_working_set_is_kept(Gpu& gpu) {
  setenv("COLIBRI_STANDIN_WIRED_LIMIT_MB", "8", 1);
  std::vector<std::shared_ptr<Buffer>> held;
  CHECK(throws<ComputeError>("left of what", [&] {
    while (held.size() < 8) {
      held.push_back(gpu.device->allocate(1 << 20));
    }
  }));
  gpu.add(gpu.a, gpu.b, 3);
  CHECK(gpu.get(gpu.b) == 3);
}

void the_counters_of_memory_are_in_bytes(Gpu&) {
  CHECK(!read_mac_memory());
  setenv("COLIBRI_STANDIN_MEMORY_GB", "512", 1);
  CHECK(read_mac_memory()->total == Index{512} << 30 && read_mac_memory()->wired == Index{2} << 30);
}

// A launch whose groups each take a millisecond, and a count for each.
struct Slow {
  Slow(Gpu& gpu, std::uint32_t groups, double group_work)
      : counts(gpu.device->allocate(4 * groups)) {
    setenv("COLIBRI_STANDIN_STEP_SECONDS", "3.125e-5", 1);
    Launch counting = launch("cb_count_groups", {{counts, 0}}, 1);
    counting.groups = groups;
    counting.work = groups * group_work;
    commands = gpu.device->prepare({counting});
  }

  bool all_are(std::uint32_t count) const {
    const auto* words = reinterpret_cast<const std::uint32_t*>(counts->host());
    return std::count(words, words + counts->size() / 4, count) == counts->size() / 4;
  }

  std::shared_ptr<Buffer> counts;
  std::unique_ptr<CommandList> commands;
};

constexpr double kMillisecondOfWork = 1.6e8;  // on the slowest GPU

void a_long_launch_is_cut_into_portions(Gpu& gpu) {
  const Slow slow(gpu, 2950, kMillisecondOfWork);
  slow.commands->submit();
  gpu.device->wait();
  CHECK(slow.all_are(1) && gpu.count("command_buffers") == 30 && gpu.count("watchdog_kills") == 0);
}

void portions_follow_the_measured_speed(Gpu&) {
  for (const double error : {0.1, 10.0}) {
    Gpu fresh;
    Slow(fresh, 100, error * kMillisecondOfWork).commands->submit();
    fresh.device->wait();
    const Slow slow(fresh, 2950, error * kMillisecondOfWork);
    for (int run = 0; run < 2; ++run) {
      const Index before = fresh.count("command_buffers");
      slow.commands->submit();
      fresh.device->wait();
      CHECK(run == 0 || std::abs(fresh.count("command_buffers") - before - 30) <= 1);
    }
    CHECK(slow.all_are(2));
  }
}

void a_kill_stops_later_kernels_but_loses_no_upload(Gpu& gpu) {
  const Slow slow(gpu, 1000, kMillisecondOfWork / 12);
  slow.commands->submit();
  gpu.put(gpu.a, 50);
  gpu.add(gpu.a, gpu.b, 2);
  CHECK(throws<WatchdogError>("Impacting Interactivity", [&] { gpu.device->wait(); }));
  CHECK(gpu.get(gpu.a) == 50 && gpu.get(gpu.b) == 0 && gpu.count("watchdog_kills") == 1);
  slow.commands->submit();
  gpu.add(gpu.a, gpu.b, 2);
  CHECK(gpu.get(gpu.b) == 52);
}

void a_gpu_that_is_always_killed_fails(Gpu& gpu) {
  setenv("COLIBRI_STANDIN_KILL_SECONDS", "0", 1);
  const auto run = [&] {
    gpu.add(gpu.a, gpu.b, 1);
    gpu.device->wait();
  };
  for (int tries = 0; tries < 3; ++tries) {
    CHECK(throws<WatchdogError>("Impacting", run));
  }
  CHECK(throws<DeviceError>("Impacting", [&] { throws<WatchdogError>("", run); }));
  CHECK(throws<DeviceError>("Impacting", [&] { gpu.device->allocate(4); }));
}

// One kernel of 10 ms among nine short ones, timed with some noise.
void noise_does_not_mislead_the_pacer(Gpu&) {
  std::vector<Launch> launches(10);
  for (std::size_t i = 0; i < launches.size(); ++i) {
    launches[i].kernel = concat("kernel ", i);
    launches[i].groups = 100'000;
    launches[i].work = i == 0 ? 1.6e9 : 8e6;
  }
  Pacer pacer;
  for (int turn = 0; turn < 1000; ++turn) {
    pacer.record(pacer.divide(launches).front(), 0.01045 * (turn % 2 ? 1.03 : 0.97));
  }
  launches.resize(1);
  launches[0].work *= 95;
  CHECK(pacer.divide(launches).size() >= 9);
}

void kills_far_apart_are_forgiven(Gpu&) {
  Pacer pacer;
  for (int kill = 0; kill < 10; ++kill) {
    CHECK(pacer.tighten());
    pacer.record({}, 61);
  }
}

#define CASE(function) {#function, function}

const Cases<Gpu> kCases = {
    CASE(idle_upload_is_immediate),
    CASE(uploads_keep_their_place),
    CASE(odd_uploads_keep_their_place),
    CASE(a_token_waits_once),
    CASE(the_queue_never_overflows),
    CASE(dropped_buffers_outlive_their_work),
    CASE(another_thread_fills_and_releases),
    CASE(a_fault_is_found_and_sticks),
    CASE(limits_are_errors),
    CASE(starting_is_reported),
    CASE(groups_can_be_reversed),
    CASE(groups_of_256_run),
    CASE(buffers_stay_wired_through_a_pause),
    CASE(an_idle_model_gives_its_memory_back),
    CASE(an_older_system_has_no_sets),
    CASE(the_working_set_is_kept),
    CASE(the_counters_of_memory_are_in_bytes),
    CASE(a_long_launch_is_cut_into_portions),
    CASE(portions_follow_the_measured_speed),
    CASE(a_kill_stops_later_kernels_but_loses_no_upload),
    CASE(a_gpu_that_is_always_killed_fails),
    CASE(noise_does_not_mislead_the_pacer),
    CASE(kills_far_apart_are_forgiven),
};

}  // namespace

int main(int argc, char** argv) {
  run_case(kCases, argc, argv);
}
