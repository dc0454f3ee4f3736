"""Sequences, batches, the pages that hold their state, and snapshots of it."""
