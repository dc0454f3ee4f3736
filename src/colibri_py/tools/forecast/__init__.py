"""What a model would need on a machine, and how fast it would run there, without loading it."""
