"""GGUF files, which llama.cpp, Ollama and LM Studio use, read as they are."""
