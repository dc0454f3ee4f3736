// An Objective-C runtime for what clang emits with -fobjc-runtime=objfw -fobjc-arc: classes,
// messages, reference counts and autorelease pools. No blocks, categories or weak references.
#include "objc_runtime.h"

#include <unwind.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <new>
#include <string_view>
#include <vector>

#include "misuse.h"
#include "objc_abi.h"

namespace standin {
namespace {

using abi::Class;
using abi::Object;

constexpr unsigned long kMetaclassFlag = 2;

// Precedes each instance.
struct alignas(std::max_align_t) Header {
  std::atomic<long> references{1};
};

// The objects of each of this thread's open pools, innermost last. A thread's pools must work
// while static objects are destroyed, so this has no destructor: it is freed when it empties.
thread_local std::vector<std::vector<Object*>>* pools = nullptr;

Header* header_of(Object* object) {
  return reinterpret_cast<Header*>(object) - 1;
}

bool is_counted(const Object* object) {
  return object != nullptr && (object->isa->info & kMetaclassFlag) == 0;
}

abi::Implementation own_method(const Class* objc_class, const char* name) {
  for (abi::MethodList* list = objc_class->methods; list != nullptr; list = list->next) {
    const abi::Method* methods = abi::entries_of<abi::Method>(list);
    for (unsigned i = 0; i < list->count; ++i) {
      if (std::strcmp(methods[i].selector.name, name) == 0) {
        return methods[i].implementation;
      }
    }
  }
  return nullptr;
}

abi::Implementation find_method(const Class* start, const char* name) {
  for (const Class* owner = start; owner != nullptr; owner = owner->superclass) {
    if (const abi::Implementation found = own_method(owner, name)) {
      return found;
    }
  }
  misuse(start->name, " does not answer ", name);
}

void call_own_method(const Class* objc_class, Object* object, const char* name) {
  const abi::Selector selector{name, nullptr};
  if (const abi::Implementation method = own_method(objc_class, name)) {
    method(object, &selector);
  }
}

void construct_members(const Class* objc_class, Object* object) {
  if (objc_class != nullptr) {
    construct_members(objc_class->superclass, object);
    call_own_method(objc_class, object, ".cxx_construct");
  }
}

void link(Class* objc_class, Class* superclass) {
  objc_class->superclass = superclass;
  objc_class->metaclass->superclass = superclass ? superclass->metaclass : nullptr;
  const long inherited = superclass ? superclass->instance_size : 0;
  objc_class->instance_size = inherited - objc_class->instance_size;
  for (unsigned i = 0; objc_class->ivars != nullptr && i < objc_class->ivars->count; ++i) {
    abi::Ivar& ivar = abi::entries_of<abi::Ivar>(objc_class->ivars)[i];
    ivar.offset += inherited;
    *objc_class->ivar_offsets[i] = ivar.offset;
  }
}

// Files load in any order, so a class may have to wait for its superclass.
void add_class(Class* objc_class) {
  static std::map<std::string_view, Class*> linked;
  static std::multimap<std::string_view, Class*> waiting;  // by the superclass's name
  const char* parent = objc_class->superclass_name;
  if (parent != nullptr && !linked.contains(parent)) {
    waiting.emplace(parent, objc_class);
    return;
  }
  link(objc_class, parent != nullptr ? linked[parent] : nullptr);
  linked[objc_class->name] = objc_class;
  while (const auto child = waiting.extract(objc_class->name)) {
    add_class(child.mapped());
  }
}

}  // namespace

void* create_instance(void* objc_class) {
  auto* isa = static_cast<Class*>(objc_class);
  void* memory = std::calloc(1, sizeof(Header) + isa->instance_size);
  expect(memory != nullptr, "no memory for a ", isa->name);
  auto* object = new (new (memory) Header + 1) Object{isa};
  construct_members(isa, object);
  return object;
}

void destroy_instance(void* instance) {
  auto* object = static_cast<Object*>(instance);
  for (const Class* owner = object->isa; owner != nullptr; owner = owner->superclass) {
    call_own_method(owner, object, ".cxx_destruct");
  }
  std::free(header_of(object));
}

bool answers(void* object, const void* selector) {
  const Class* owner = static_cast<Object*>(object)->isa;
  while (owner != nullptr && own_method(owner, name_of(selector)) == nullptr) {
    owner = owner->superclass;
  }
  return owner != nullptr;
}

const char* name_of(const void* selector) {
  return static_cast<const abi::Selector*>(selector)->name;
}

extern "C" {

void __objc_exec_class(abi::Module* module) {
  Class** classes = abi::entries_of<Class*>(module->symbols);
  for (unsigned i = 0; i < module->symbols->class_count; ++i) {
    add_class(classes[i]);
  }
}

abi::Implementation objc_msg_lookup(Object* object, const abi::Selector* selector) {
  expect(object != nullptr, "the message ", selector->name, " was sent to nil");
  return find_method(object->isa, selector->name);
}

abi::Implementation objc_msg_lookup_super(abi::Super* super, const abi::Selector* selector) {
  return find_method(super->start, selector->name);
}

Object* objc_retain(Object* object) {
  if (is_counted(object)) {
    ++header_of(object)->references;
  }
  return object;
}

void objc_release(Object* object) {
  if (is_counted(object) && --header_of(object)->references == 0) {
    // A dealloc method may retain and release its own object, which must not die twice.
    header_of(object)->references = 1;
    const abi::Selector dealloc{"dealloc", nullptr};
    find_method(object->isa, dealloc.name)(object, &dealloc);
  }
}

void objc_storeStrong(Object** place, Object* object) {
  Object* old = *place;
  *place = objc_retain(object);
  objc_release(old);
}

Object* objc_autorelease(Object* object) {
  if (is_counted(object)) {
    expect(pools != nullptr, "a ", object->isa->name, " was autoreleased with no pool");
    pools->back().push_back(object);
  }
  return object;
}

Object* objc_retainAutorelease(Object* object) {
  return objc_autorelease(objc_retain(object));
}

Object* objc_autoreleaseReturnValue(Object* object) {
  return objc_autorelease(object);
}

Object* objc_retainAutoreleaseReturnValue(Object* object) {
  return objc_retainAutorelease(object);
}

Object* objc_retainAutoreleasedReturnValue(Object* object) {
  return objc_retain(object);
}

Object* objc_getProperty(Object* self, const abi::Selector*, std::ptrdiff_t offset, bool) {
  return *reinterpret_cast<Object**>(reinterpret_cast<char*>(self) + offset);
}

// The token is the pool's depth.
std::uintptr_t objc_autoreleasePoolPush() {
  if (pools == nullptr) {
    pools = new std::vector<std::vector<Object*>>;
  }
  pools->emplace_back();
  return pools->size();
}

void objc_autoreleasePoolPop(std::uintptr_t depth) {
  expect(pools != nullptr && pools->size() == depth, "an inner pool was left undrained");
  while (!pools->back().empty()) {
    Object* object = pools->back().back();
    pools->back().pop_back();
    objc_release(object);
  }
  pools->pop_back();
  if (pools->empty()) {
    delete pools;
    pools = nullptr;
  }
}

_Unwind_Reason_Code __gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                         _Unwind_Exception*, _Unwind_Context*);

// Only C++ exceptions are ever thrown.
_Unwind_Reason_Code __gnu_objc_personality_v0(int version, _Unwind_Action actions,
                                              _Unwind_Exception_Class kind,
                                              _Unwind_Exception* exception,
                                              _Unwind_Context* context) {
  return __gxx_personality_v0(version, actions, kind, exception, context);
}

}  // extern "C"

}  // namespace standin
