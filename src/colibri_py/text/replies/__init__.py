"""A model's tokens, sorted into answer, reasoning and tool calls."""
