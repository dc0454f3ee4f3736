// The records that clang emits with -fobjc-runtime=objfw. A list's entries follow its last member.
#pragma once

#include <cstdint>

namespace standin::abi {

struct Selector {
  const char* name;
  const char* types;
};

struct Object;
using Implementation = void (*)(Object* self, const Selector* selector);

struct Method {
  Selector selector;
  Implementation implementation;
};

struct MethodList {
  MethodList* next;
  unsigned count;
};

struct Ivar {
  const char* name;
  const char* type;
  unsigned offset;
};

struct alignas(Ivar) IvarList {
  unsigned count;
};

struct Class {
  Class* metaclass;
  union {
    const char* superclass_name;  // until the class is linked
    Class* superclass;
  };
  const char* name;
  unsigned long version;
  unsigned long info;
  long instance_size;  // until it is linked: minus the size of its own ivars
  IvarList* ivars;
  MethodList* methods;
  void* unused[6];
  std::int32_t** ivar_offsets;
};

struct Object {
  Class* isa;
};

struct Super {
  Object* self;
  Class* start;
};

struct SymbolTable {
  unsigned long selector_count;
  Selector* selectors;
  std::uint16_t class_count;
  std::uint16_t category_count;
};

struct Module {
  unsigned long version;
  unsigned long size;
  const char* name;
  SymbolTable* symbols;
};

template <typename Entry, typename List>
Entry* entries_of(List* list) {
  return reinterpret_cast<Entry*>(list + 1);
}

}  // namespace standin::abi
