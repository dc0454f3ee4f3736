// Cuts a GPU's work into portions that a watchdog will not end. This decides; it launches nothing.
#pragma once

#include <span>

#include "gpu/device.h"

namespace colibri::gpu {

// What one command buffer holds.
struct Portion {
  // Some threadgroups of one launch.
  struct Piece {
    std::size_t launch;
    std::uint32_t first_group;
    std::uint32_t groups;
  };

  struct Work {
    double amount = 0;
    bool may_be_far_less = false;
  };

  std::vector<Piece> pieces;
  std::map<std::string, Work> work;  // by kernel
};

// Predicts a launch's time from its work and from how fast its kernel has been.
class Pacer {
 public:
  std::vector<Portion> divide(std::span<const Launch> launches) const;

  void record(const Portion& portion, double seconds);

  // For when a portion was ended all the same. False if smaller ones are not worth trying.
  bool tighten();

 private:
  double cost_of(const std::string& kernel) const;

  int tightenings_ = 0;
  double unharmed_seconds_ = 0;          // since the last change to that
  std::map<std::string, double> costs_;  // seconds for a unit of work
};

}  // namespace colibri::gpu
