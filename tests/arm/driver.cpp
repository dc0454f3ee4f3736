// The CPU backend without Python, for an emulator to run.
//
//   driver                         prints the instruction sets of this processor
//   driver SET exact|fast THREADS  answers each request with its buffers and a line of counters
#include <cxxabi.h>

#include <algorithm>
#include <cctype>

#include "cpu/cpu_backend.h"
#include "cpu/instruction_sets.h"
#include "tests/arm/request.h"

namespace colibri {
namespace {

// What Recording calls an operation: kv_write for colibri::KvWrite.
template <typename Op>
const std::string& method_name() {
  static const std::string kName = [] {
    char* demangled = abi::__cxa_demangle(typeid(Op).name(), nullptr, nullptr, nullptr);
    std::string name;
    for (const char* letter = std::strrchr(demangled, ':') + 1; *letter != 0; ++letter) {
      name += std::isupper(*letter) && !name.empty() ? "_" : "";
      name += static_cast<char>(std::tolower(*letter));
    }
    std::free(demangled);
    return name;
  }();
  return kName;
}

template <std::size_t kIndex = 0>
Operation read_operation(Request& request, const std::string& name) {
  if constexpr (kIndex == std::variant_size_v<Operation>) {
    throw InputError(concat("[driver] no operation is called ", name));
  } else {
    using Op = std::variant_alternative_t<kIndex, Operation>;
    if (name == method_name<Op>()) {
      return request.read<Op>();
    }
    return read_operation<kIndex + 1>(request, name);
  }
}

// This process's address for one of the sender's.
std::uint64_t relocated(std::uint64_t address, const Request& request) {
  const auto& [start, buffer] = *std::prev(request.buffers.upper_bound(address));
  return buffer->address() + (address - start);
}

// Replaces a table of the sender's addresses by a copy that holds this process's.
void relocate(Tensor& table, const Request& request) {
  const auto memory = std::make_shared<HostBuffer>(4 * table.rows * table.cols);
  const Tensor copy(memory, 0, table.rows, table.cols, table.cols);
  for (Index row = 0; row < table.rows; ++row) {
    for (Index i = 0; i < table.cols / 2; ++i) {
      const std::uint64_t address = table.row<std::uint64_t>(row)[i];
      copy.row<std::uint64_t>(row)[i] = address == 0 ? 0 : relocated(address, request);
    }
  }
  table = copy;
}

template <typename Op>
void relocate(Op& op, const Request& request) {
  if constexpr (std::is_same_v<Op, MoeBlockBegin>) {
    relocate(op.table, request);
  } else if constexpr (std::is_same_v<Op, IndexSelect>) {
    relocate(op.keys.table, request);
  } else if constexpr (requires { op.slots; }) {
    relocate(op.slots.table, request);
  } else if constexpr (requires { op.pages; }) {
    relocate(op.pages.table, request);
  }
}

void answer(Backend& backend) {
  Request request;
  const bool steady = request.read<Index>() != 0;
  const bool as_alone = request.read<Index>() != 0;
  for (Index left = request.read<Index>(); left > 0; --left) {
    const auto name = request.read<std::string>();
    if (name == "convert") {
      const auto source = request.read<Matrix>();
      const auto target = request.read<Matrix>();
      cpu::best_kernels().convert(source.view(), {target.buffer->host(), target.layout});
      continue;
    }
    Operation operation = read_operation(request, name);
    std::visit([&](auto& op) { relocate(op, request); }, operation);
    backend.compile({.steady = steady, .as_alone = as_alone, .operations = {operation}})->run();
  }
  for (const auto& [address, buffer] : request.buffers) {
    std::fwrite(buffer->host(), 1, buffer->size(), stdout);
  }
  for (const auto& [name, count] : backend.counters()) {
    std::fputs(concat(name, "=", count, " ").c_str(), stdout);
  }
  std::puts("");
  std::fflush(stdout);
}

}  // namespace
}  // namespace colibri

int main(int count, char** arguments) try {
  if (count != 4) {
    for (const std::string& name : colibri::cpu::instruction_sets()) {
      std::puts(name.c_str());
    }
    return 0;
  }
  const bool exact = std::string(arguments[2]) == "exact";
  const auto backend = colibri::cpu::make_backend(std::stoi(arguments[3]), exact, arguments[1]);
  while (std::ungetc(std::getchar(), stdin) != EOF) {
    colibri::answer(*backend);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
