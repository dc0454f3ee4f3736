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

// The defaults are for a Mac.
struct Pace {
  // Seconds for a unit of work, before any has been timed: an eighth of the peak of an M1.
  double first_cost = 1 / 1.6e11;
  // Seconds for a portion. Metal's limit is not documented. Reports put it at seconds, and at less
  // while a display is busy.
  double aim = 0.1;
  // So that the GPU starts on a token while the host still encodes the rest of it.
  std::size_t most_pieces = 64;
};

// Predicts a launch's time from its work and from how fast its kernel has been.
class Pacer {
 public:
  Pacer() = default;
  explicit Pacer(const Pace& pace) : pace_(pace) {}

  std::vector<Portion> divide(std::span<const Launch> launches) const;

  double predict(const Portion& portion) const;  // seconds

  void record(const Portion& portion, double seconds);

  // For when a portion was ended all the same. False if smaller ones are not worth trying.
  bool tighten();

 private:
  double cost_of(const std::string& kernel) const;

  Pace pace_;
  int tightenings_ = 0;
  double unharmed_seconds_ = 0;          // since the last change to that
  std::map<std::string, double> costs_;  // seconds for a unit of work
};

}  // namespace colibri::gpu
