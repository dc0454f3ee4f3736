"""Holds a backend to the CPU's exact arithmetic, and dumps tensors. docs/verify.md explains how."""
