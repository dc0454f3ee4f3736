"""Snapshots of a sequence's state, so that a prompt's known beginning is not computed again."""
