"""From what a user calls a model to a folder or a GGUF file, downloading it if need be."""
