"""Holds backends to the CPU's exact arithmetic, and dumps tensors. See docs/backends.md."""
