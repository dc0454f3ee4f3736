"""A short file of mathematics for each family, built from the layers of `layers.py`."""
