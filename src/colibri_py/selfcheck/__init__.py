"""Holds a backend's kernels to the CPU's exact arithmetic, for `auto` and for `verify`."""
