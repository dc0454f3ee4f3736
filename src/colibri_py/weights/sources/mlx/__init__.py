"""What is particular to the safetensors files that mlx-lm writes."""
