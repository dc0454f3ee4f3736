"""Weights that move during a pass: experts through a cache, and a trunk that does not fit."""
