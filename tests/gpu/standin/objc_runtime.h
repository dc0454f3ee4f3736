// What the root class needs of the runtime.
#pragma once

namespace standin {

// An instance with its C++ members constructed, and one reference.
void* create_instance(void* objc_class);

// Destroys the members and frees the memory.
void destroy_instance(void* object);

bool answers(void* object, const void* selector);

const char* name_of(const void* selector);

}  // namespace standin
