# The instruction sets of arm64, plainest first.
target_sources(_native PRIVATE csrc/cpu/arm/processor.cpp)
