"""A conversation, written as a model's prompt."""
