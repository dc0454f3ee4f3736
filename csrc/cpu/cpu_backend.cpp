#include "cpu/cpu_backend.h"

#include "core/errors.h"
#include "core/process.h"
#include "cpu/float_mode.h"
#include "cpu/instruction_sets.h"

namespace colibri::cpu {
namespace {

constexpr int kMaxThreads = 1024;

class CpuBackend : public Backend {
 public:
  CpuBackend(int threads, bool exact, const Kernels& kernels)
      : kernels_(kernels), workspace_(threads, exact) {}

  std::string description() const override {
    const int threads = workspace_.pool.size();
    return concat("CPU (", kernels_.name, ", ", threads, threads == 1 ? " thread)" : " threads)");
  }

  Counters counters() const override {
    Counters counters{{"cpu_operations", operations_run_}};
    for (const auto& [name, uses] : workspace_.kernel_uses) {
      counters.emplace(name, uses);
    }
    return counters;
  }

  std::shared_ptr<Buffer> allocate(Index size) override {
    return std::make_shared<HostBuffer>(size);
  }

  std::unique_ptr<Program> compile(const Recording& recording) override;

  void write(const std::shared_ptr<Buffer>& buffer, Index offset, ConstBytes bytes) override {
    buffer->store(offset, bytes);
  }

  void read(const std::shared_ptr<Buffer>& buffer, Index offset, Bytes bytes) override {
    buffer->check_range(offset, std::ssize(bytes));
    std::copy_n(buffer->host() + offset, bytes.size(), bytes.begin());
  }

  void wait() override {}

  void execute(const Recording& recording) {
    workspace_.steady = recording.steady;
    workspace_.as_alone = recording.as_alone;
    const FlushDenormals flush;
    for (const Operation& operation : recording.operations) {
      kernels_.execute(operation, workspace_);
    }
    operations_run_ += std::ssize(recording.operations);
  }

 private:
  const Kernels& kernels_;
  Workspace workspace_;
  Index operations_run_ = 0;
};

class CpuProgram : public Program {
 public:
  CpuProgram(std::shared_ptr<CpuBackend> backend, Recording recording)
      : backend_(std::move(backend)), recording_(std::move(recording)) {}

  void run() override { backend_->execute(recording_); }

 private:
  std::shared_ptr<CpuBackend> backend_;
  Recording recording_;
};

std::unique_ptr<Program> CpuBackend::compile(const Recording& recording) {
  auto self = std::static_pointer_cast<CpuBackend>(shared_from_this());
  return std::make_unique<CpuProgram>(std::move(self), recording);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

std::shared_ptr<Backend> make_backend(int threads, bool exact, const std::string& instruction_set) {
  require(threads >= 1 && threads <= kMaxThreads, "cpu", "1 to ", kMaxThreads, " threads, got ",
          threads);
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels->name == instruction_set) {
      return owned_by_this_process(std::make_unique<CpuBackend>(threads, exact, *kernels));
    }
  }
  throw InputError(concat("[cpu] this processor has no instruction set ", instruction_set));
}

}  // namespace colibri::cpu
