#include "gpu/vulkan/runner.h"

namespace colibri::gpu::vulkan {
namespace {

constexpr Index kBlockBytes = 4 << 20;
constexpr std::uint32_t kMostUnfinished = 512;  // a token of 93 layers submits up to 280 parts
constexpr double kCoreSpeed = 2e10;             // multiply-adds a second: an eighth of a usual peak
// Linux resets a GPU after two seconds or more in one submission.
constexpr double kAimSeconds = 0.2;
constexpr double kDrift = 2;  // times the prediction, beyond which the parts are cut again

Pace pace_of(const Adapter& gpu) {
  // Replayed commands cost the host no time, so there is no reason to send the first ones early.
  return {.first_cost = 1 / (kCoreSpeed * gpu.cores), .aim = kAimSeconds, .most_pieces = SIZE_MAX};
}

}  // namespace

Runner::Runner(const std::shared_ptr<Context>& context)
    : context_(context),
      pacer_(pace_of(context->gpu)),
      pair_users_(kMostUnfinished),
      copier_(context, context->compute_queue(), kBlockBytes) {
  if (context->gpu.timestamp_bits > 0) {
    timestamps_ = context->make(vk.CreateQueryPool, vk.DestroyQueryPool,
                                {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                 .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                 .queryCount = 2 * kMostUnfinished},
                                "make a clock");
    vk.ResetQueryPool(context->device, timestamps_.get(), 0, 2 * kMostUnfinished);
  }
}

void Runner::run(Replay& replay) {
  context_->throw_if_failed();
  const double seconds = predict(replay);
  const bool is_slower = seconds > kAimSeconds && seconds > kDrift * replay.predicted_seconds;
  const bool is_faster = replay.parts.size() > 1 && (kDrift * seconds < replay.predicted_seconds ||
                                                     kDrift * seconds < kAimSeconds);
  if (replay.parts.empty() || is_slower || is_faster) {
    cut(replay);
  }
  for (const auto& part : replay.parts) {
    submit(part);
  }
}

Counters Runner::counters() const {
  return {{"command_buffers", parts_run_},
          {"recorded_command_buffers", parts_recorded_},
          {"recorded_barriers", barriers_recorded_},
          {"gpu_busy_ns", static_cast<Index>(busy_nanoseconds_)}};
}

double Runner::predict(const Replay& replay) const {
  double seconds = 0;
  for (const auto& part : replay.parts) {
    seconds += pacer_.predict(part->portion);
  }
  return seconds;
}

void Runner::cut(Replay& replay) {
  std::vector<std::shared_ptr<const Replay::Part>> parts;
  CommandPool& pool = stream().pool();
  for (Portion& portion : pacer_.divide(replay.dispatches->launches())) {
    // It may be submitted again before it has finished.
    const Commands commands = pool.begin(VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
    barriers_recorded_ += replay.dispatches->record(portion, commands.get());
    if (context_->gpu.unified) {
      show_to_host(commands.get());
    }
    pool.end(commands);
    parts.push_back(
        std::make_shared<Replay::Part>(std::move(portion), commands, replay.dispatches));
  }
  parts_recorded_ += std::ssize(parts);
  replay.parts = std::move(parts);
  replay.predicted_seconds = predict(replay);
}

void Runner::submit(const std::shared_ptr<const Replay::Part>& part) {
  const std::uint32_t pair = parts_run_++ % kMostUnfinished;
  stream().await(pair_users_[pair]);
  const auto stamp = [&](std::uint32_t query) {
    if (timestamps_) {
      vk.CmdWriteTimestamp(stream().commands(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                           timestamps_.get(), query);
    }
  };
  stamp(2 * pair);
  stream().append(part->commands);
  stamp(2 * pair + 1);
  pair_users_[pair] = stream().flush([this, pair, part] { read_clock(2 * pair, part->portion); });
}

void Runner::read_clock(std::uint32_t query, const Portion& portion) {
  if (!timestamps_) {
    return;
  }
  std::uint64_t ticks[2] = {};
  {
    // Older versions of lavapipe use the queue for this.
    const std::lock_guard lock(context_->compute_queue().mutex);
    context_->check(
        vk.GetQueryPoolResults(context_->device, timestamps_.get(), query, 2, sizeof ticks, ticks,
                               sizeof ticks[0], VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "read its clock");
    vk.ResetQueryPool(context_->device, timestamps_.get(), query, 2);
  }
  const Adapter& gpu = context_->gpu;
  const std::uint64_t elapsed = (ticks[1] - ticks[0]) & (UINT64_MAX >> (64 - gpu.timestamp_bits));
  const double nanoseconds = static_cast<double>(elapsed) * gpu.limits().timestampPeriod;
  busy_nanoseconds_ += nanoseconds;
  pacer_.record(portion, nanoseconds * 1e-9);
}

}  // namespace colibri::gpu::vulkan
