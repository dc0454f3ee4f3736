// A program of named cases: `program NAME` runs one, and exits with 0 if it ran to its end.
#pragma once

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

#define CHECK(condition) check_that(condition, #condition, __LINE__)

inline void check_that(bool condition, const char* text, int line) {
  if (!condition) {
    std::cerr << "line " << line << ": failed: " << text << std::endl;
    std::_Exit(1);
  }
}

template <typename Fixture>
using Cases = std::map<std::string, void (*)(Fixture&)>;

template <typename Fixture>
void run_case(const Cases<Fixture>& cases, int argc, char** argv) {
  CHECK(argc == 2 && cases.contains(argv[1]));
  Fixture fixture;
  cases.at(argv[1])(fixture);
}
