"""Holds a backend to the CPU's exact arithmetic, and dumps tensors. See docs/backends.md."""
