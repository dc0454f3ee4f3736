// What Python sees of a processor: memory, and programs that are recorded once and replayed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/errors.h"
#include "core/operations.h"
#include "core/temporaries.h"
#include "core/uploader.h"

namespace colibri {

using Counters = std::map<std::string, Index>;
using Facts = std::map<std::string, std::string>;

// In bytes.
struct MemoryLimits {
  Index free;
  Index largest_buffer;
  bool unified;  // it is the host's memory, so the host's limits hold as well
};

inline InputError no_bus() {
  return InputError("[upload] need a discrete card, got a processor that uses the host's memory");
}

// Operations that have passed their checks, in order.
struct Recording {
  // A row has the same bits in any batch, in fast arithmetic too: it takes the kernels for many
  // rows however few there are.
  bool steady = false;
  std::shared_ptr<Temporaries> temporaries = {};  // if null, the program has its own
  // On the CPU, a row has the bits that it would have alone: it takes the kernels for few rows.
  bool as_alone = false;
  std::vector<Operation> operations = {};
};

// Keeps its backend and its operations' buffers alive.
class Program {
 public:
  virtual ~Program() = default;

  // May return before the work is done. Runs, writes and reads take effect in the order called.
  virtual void run() = 0;
};

// To be used by one thread at a time.
class Backend : public std::enable_shared_from_this<Backend> {
 public:
  virtual ~Backend() = default;

  virtual std::string description() const = 0;

  // Running totals that show which paths did the work.
  virtual Counters counters() const = 0;

  // A GPU's limits and its compiler's messages, for a bug report.
  virtual Facts facts() const { return {}; }

  // The tiles that a GPU can use for a product with many inputs, the default first. The choice
  // changes no bit, and holds for the programs that are compiled after it.
  virtual std::vector<Index> tile_sides() const { return {}; }
  virtual void use_tile_side(Index) {}

  // None where the host's memory is the only limit.
  virtual std::optional<MemoryLimits> memory_limits() const { return std::nullopt; }

  // Zero-filled. Throws ComputeError when memory is short.
  virtual std::shared_ptr<Buffer> allocate(Index size) = 0;

  // These two are for a discrete card. The buffer is zero-filled, and in the host's memory.
  virtual std::shared_ptr<Buffer> allocate_pinned(Index) { throw no_bus(); }
  virtual std::shared_ptr<Uploader> make_uploader() { throw no_bus(); }

  virtual std::unique_ptr<Program> compile(const Recording& recording) = 0;

  // A hint that one like this will soon be compiled.
  virtual void foresee(const Recording&) {}

  virtual void write(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) = 0;

  // Waits for earlier work, as `wait` does.
  virtual void read(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) = 0;

  virtual void wait() = 0;
};

}  // namespace colibri
