// Pointers into threadgroup memory, which Vulkan lacks. A kernel has one array of words, and a
// pointer is a place in it. A struct there is a place too, with a property for each field.

// cmake/spirv.py sets these two for each kernel.
[vk::constant_id(5)] const uint kOwnWords = 0;
[vk::constant_id(6)] const uint kExchangeWords = 0;  // for each thread, in simdgroup.slang

static const uint kIsSplit = 1 / (kSubgroupSize / 32 + 1);  // 1 or 0, in a form that sizes an array

// It is the only variable there, so that it is aligned for cooperative matrices. The last term
// keeps it from being empty.
groupshared uint arena[kOwnWords + kExchangeWords * kThreads * kIsSplit + 1 / (kOwnWords + 1)];

interface IStored {
  static const uint words;
  static This read(uint at);
  void write(uint at);
}

extension uint : IStored {
  static const uint words = 1;
  static uint read(uint at) { return arena[at]; }
  void write(uint at) { arena[at] = this; }
}

extension float : IStored {
  static const uint words = 1;
  static float read(uint at) { return asfloat(arena[at]); }
  void write(uint at) { arena[at] = asuint(this); }
}

extension uint2 : IStored {
  static const uint words = 2;
  static uint2 read(uint at) { return uint2(arena[at], arena[at + 1]); }
  void write(uint at) {
    arena[at] = this.x;
    arena[at + 1] = this.y;
  }
}

extension ulong : IStored {
  static const uint words = 2;
  static ulong read(uint at) { return as_type<ulong>(uint2.read(at)); }
  void write(uint at) { as_type<uint2>(this).write(at); }
}

extension uint4 : IStored {
  static const uint words = 4;
  static uint4 read(uint at) { return uint4(uint2.read(at), uint2.read(at + 2)); }
  void write(uint at) {
    this.xy.write(at);
    this.zw.write(at + 2);
  }
}

extension float4 : IStored {
  static const uint words = 4;
  static float4 read(uint at) { return asfloat(uint4.read(at)); }
  void write(uint at) { asuint(this).write(at); }
}

interface IPlace {
  uint place();
}

struct Shared<T : IStored> : IPlace {
  uint at;

  uint place() { return at; }

  __subscript(uint index)->T {
    get { return T.read(at + index * T.words); }
    [nonmutating] set { newValue.write(at + index * T.words); }
  }
}

struct SharedRows<T : IStored> : IPlace {
  uint at;
  uint cols;

  uint place() { return at; }

  __subscript(uint row)->Shared<T> {
    get { return Shared<T>(at + row * cols * T.words); }
  }
}

Shared<T> operator+<T : IStored>(Shared<T> first, uint count) {
  return Shared<T>(first.at + count * T.words);
}

void operator+=<T : IStored>(inout Shared<T> first, uint count) {
  first = first + count;
}

Shared<To> threadgroup_cast<To : IStored, From : IPlace>(From from) {
  return Shared<To>(from.place());
}
