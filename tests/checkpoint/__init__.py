"""Tests of reading a model's files."""
