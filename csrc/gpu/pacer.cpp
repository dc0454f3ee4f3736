#include "gpu/pacer.h"

#include <algorithm>
#include <cmath>

namespace colibri::gpu {
namespace {

constexpr double kLeastTellingSeconds = 0.005;  // a shorter time is mostly overhead
// In one step, since another program or a page-in may have held the portion up.
constexpr double kMostSlowing = 16;
constexpr double kMostHastening = 2;
constexpr int kTightening = 4;
constexpr int kMostTightenings = 3;
constexpr double kForgivingSeconds = 60;  // of work without a kill, which undo one tightening
constexpr double kSurprise = 2;           // times the prediction, which noise does not explain
// Fewer would leave cores idle, and so end no sooner.
constexpr std::uint32_t kUsualLeastGroups = 32;

}  // namespace

std::vector<Portion> Pacer::divide(std::span<const Launch> launches) const {
  const double tightness = std::pow(kTightening, tightenings_);
  const double most_seconds = pace_.aim / tightness;
  const auto least_groups = static_cast<std::uint32_t>(std::ceil(kUsualLeastGroups / tightness));
  std::vector<Portion> portions;
  double left = 0;  // seconds, in the last portion
  for (std::size_t index = 0; index < launches.size(); ++index) {
    const Launch& launch = launches[index];
    const double group_work = launch.work / launch.groups;
    const double group_seconds = group_work * cost_of(launch.kernel);
    // Equal pieces, as the last of unequal ones might leave most of the GPU idle.
    const double needed = std::ceil(launch.groups * group_seconds / most_seconds);
    const auto pieces = static_cast<Index>(std::clamp<double>(needed, 1, launch.groups));
    const auto step = std::max<std::uint32_t>(ceil_div(launch.groups, pieces), least_groups);
    for (std::uint32_t first = 0; first < launch.groups; first += step) {
      const std::uint32_t groups = std::min(step, launch.groups - first);
      if (portions.empty() || groups * group_seconds > left ||
          portions.back().pieces.size() == pace_.most_pieces) {
        portions.emplace_back();
        left = most_seconds;
      }
      left -= groups * group_seconds;
      portions.back().pieces.push_back({index, first, groups});
      Portion::Work& work = portions.back().work[launch.kernel];
      work.amount += groups * group_work;
      work.may_be_far_less |= launch.may_do_far_less;
    }
  }
  return portions;
}

double Pacer::predict(const Portion& portion) const {
  double seconds = 0;
  for (const auto& [kernel, work] : portion.work) {
    seconds += work.amount * cost_of(kernel);
  }
  return seconds;
}

// Any of the kernels may be why a portion was very slow. Otherwise its time speaks only of those
// that were to take most of it.
void Pacer::record(const Portion& portion, double seconds) {
  if (tightenings_ > 0 && (unharmed_seconds_ += seconds) > kForgivingSeconds) {
    unharmed_seconds_ = 0;
    --tightenings_;
  }
  std::map<std::string, double> costs;
  double predicted = 0;
  for (const auto& [kernel, work] : portion.work) {
    predicted += work.amount * (costs[kernel] = cost_of(kernel));
  }
  if (predicted == 0 || std::max(seconds, predicted) < kLeastTellingSeconds) {
    return;
  }
  const double ratio = std::clamp(seconds / predicted, 1 / kMostHastening, kMostSlowing);
  for (const auto& [kernel, work] : portion.work) {
    const double cost = costs[kernel];
    const double factor =
        ratio > kSurprise ? ratio : std::pow(ratio, work.amount * cost / predicted);
    const double least = work.may_be_far_less ? std::min(cost, pace_.first_cost) : 0;
    costs_[kernel] = std::max(cost * factor, least);
  }
}

bool Pacer::tighten() {
  unharmed_seconds_ = 0;
  return ++tightenings_ <= kMostTightenings;
}

// A kernel that has not been timed counts as the slowest.
double Pacer::cost_of(const std::string& kernel) const {
  if (const auto known = costs_.find(kernel); known != costs_.end()) {
    return known->second;
  }
  double cost = pace_.first_cost;
  for (const auto& other : costs_) {
    cost = std::max(cost, other.second);
  }
  return cost;
}

}  // namespace colibri::gpu
