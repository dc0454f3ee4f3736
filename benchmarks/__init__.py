"""Time colibri beside llama.cpp. Run the scripts from the repository's root, with `python -m`."""
