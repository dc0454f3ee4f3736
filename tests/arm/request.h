// Reads what remote.py sends: 64-bit numbers, and each structure as its fields in order.
#pragma once

#include <cstdio>
#include <map>
#include <string>

#include "core/errors.h"
#include "core/host_buffer.h"
#include "core/operations.h"

namespace colibri {

class Request {
 public:
  template <typename T>
  T read() {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      return static_cast<T>(raw<Index>());
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(raw<double>());
    } else {
      return read(std::type_identity<T>{});
    }
  }

  // By the address that each has in the sender.
  std::map<std::uint64_t, std::shared_ptr<Buffer>> buffers;

 private:
  // Turns into whichever field it initialises, so a new operation needs no code here.
  struct Field {
    template <typename T>
    operator T() && {
      return request.read<T>();
    }
    operator std::optional<Tensor>() && {
      return request.read<bool>() ? std::optional(request.read<Tensor>()) : std::nullopt;
    }
    Request& request;
  };

  // Gathers as many fields as the structure has.
  template <typename T, typename... Fields>
  T read_fields() {
    if constexpr (!kTakes<T, Fields...> || kTakes<T, Fields..., Field>) {
      return read_fields<T, Fields..., Field>();
    } else {
      return T{Fields{*this}...};
    }
  }

  template <typename T, typename... Fields>
  static constexpr bool kTakes = requires { T{std::declval<Fields>()...}; };

  template <typename T>
  T read(std::type_identity<T>) {
    return read_fields<T>();
  }

  Tensor read(std::type_identity<Tensor>) {
    return {read<std::shared_ptr<Buffer>>(), read<Index>(), read<Index>(), read<Index>(),
            read<Index>()};
  }

  Matrix read(std::type_identity<Matrix>) {
    return {read<std::shared_ptr<Buffer>>(), read<MatrixLayout>()};
  }

  template <typename T>
  std::vector<T> read(std::type_identity<std::vector<T>>) {
    std::vector<T> items;
    for (Index left = read<Index>(); left > 0; --left) {
      items.push_back(read<T>());
    }
    return items;
  }

  std::string read(std::type_identity<std::string>) {
    std::string text(read<Index>(), ' ');
    read_bytes(text.data(), text.size());
    return text;
  }

  // The content comes with the first mention.
  std::shared_ptr<Buffer> read(std::type_identity<std::shared_ptr<Buffer>>) {
    std::shared_ptr<Buffer>& buffer = buffers[read<std::uint64_t>()];
    if (!buffer) {
      buffer = std::make_shared<HostBuffer>(read<Index>());
      read_bytes(buffer->host(), buffer->size());
    }
    return buffer;
  }

  template <typename T>
  static T raw() {
    T value;
    read_bytes(&value, sizeof(value));
    return value;
  }

  static void read_bytes(void* target, std::size_t size) {
    require(std::fread(target, 1, size, stdin) == size, "driver", "a whole request");
  }
};

}  // namespace colibri
