// Where C++ meets Foundation: autorelease pools and text.
#pragma once

#import <Foundation/Foundation.h>

#include <exception>
#include <string>

namespace colibri::gpu::metal {

// Python's threads drain no pool, so every entry point brings its own. An exception that left
// @autoreleasepool would leave it undrained, so it is carried across.
template <typename Body>
auto with_pool(const Body& body) {
  std::exception_ptr failure;
  @autoreleasepool {
    try {
      return body();
    } catch (...) {
      failure = std::current_exception();
    }
  }
  std::rethrow_exception(failure);
}

inline std::string text_of(NSString* string) {
  const char* text = string != nil ? string.UTF8String : nullptr;
  return text != nullptr ? text : "";
}

inline std::string reason_of(NSError* error) {
  return error != nil ? text_of(error.localizedDescription) : "Metal gave no reason";
}

}  // namespace colibri::gpu::metal
