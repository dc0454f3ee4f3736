#include "compiler.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <vector>

namespace standin {
namespace {

namespace fs = std::filesystem;

// A file with no name. Unlike a pipe, it never makes its writer wait.
class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view text = "") : file_(std::tmpfile(), std::fclose) {
    if (!file_ || std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
        std::fseek(file_.get(), 0, SEEK_SET) != 0) {
      throw std::runtime_error(std::string("cannot write a temporary file: ") + strerror(errno));
    }
  }

  int descriptor() const { return fileno(file_.get()); }

  std::string text() const {
    std::string text(lseek(descriptor(), 0, SEEK_END), '\0');
    const ssize_t count = pread(descriptor(), text.data(), text.size(), 0);
    return text.substr(0, count > 0 ? count : 0);
  }

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

// The shared library that holds the stand-in and the emulator. The tools lie beside it.
fs::path own_library() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&own_library), &info);
  return fs::absolute(info.dli_fname);
}

// A sanitizer that was preloaded for this process would slow the compilers and report their leaks.
std::vector<char*> tool_environment() {
  std::vector<char*> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_PRELOAD=")) {
      entries.push_back(*entry);
    }
  }
  entries.push_back(nullptr);
  return entries;
}

// Returns what the command prints. If it fails, throws its complaints.
std::string run(std::vector<std::string> command, std::string_view input) {
  const TemporaryFile in(input);
  const TemporaryFile out;
  const TemporaryFile errors;
  std::vector<char*> arguments;
  for (std::string& word : command) {
    arguments.push_back(word.data());
  }
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, in.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, out.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int refusal = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(),
                                   tool_environment().data());
  posix_spawn_file_actions_destroy(&actions);
  if (refusal != 0) {
    throw std::runtime_error("cannot run " + command[0] + ": " + strerror(refusal));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0) {
    throw std::runtime_error(errors.text());
  }
  return out.text();
}

std::string build_module(std::string_view source) {
  const fs::path library = own_library();
  const fs::path script = library.parent_path() / "tests/gpu/standin/build_library.py";
  // A wheel may have been built by another Python than those of the machine that runs it.
  const char* python = access(STANDIN_PYTHON, X_OK) == 0 ? STANDIN_PYTHON : "python3";
  return run({python, "-B", script, "--emulator", library, "--sanitize", STANDIN_SANITIZE}, source);
}

}  // namespace

Compilation compile(std::string_view source) {
  try {
    void* module = dlopen(build_module(source).c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = module != nullptr ? dlsym(module, "colibri_kernel_table") : nullptr;
    if (entry == nullptr) {
      return {nullptr, dlerror()};
    }
    return {reinterpret_cast<decltype(&colibri_kernel_table)>(entry)(), ""};
  } catch (const std::runtime_error& error) {
    return {nullptr, error.what()};
  }
}

}  // namespace standin
