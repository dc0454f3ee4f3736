"""A GGUF file's tokenizer, as the description and settings that a folder would have."""
