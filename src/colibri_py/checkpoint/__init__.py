"""A model's files as published: where they are, their settings and their tensors. Read only."""
