"""Models with seeded random weights and no files, for timing a machine and checking a backend."""

from colibri_py.weights.sources.synthetic.shapes import Synthetic, kimi_k3, kimi_k3_miniature

__all__ = ["Synthetic", "kimi_k3", "kimi_k3_miniature"]
