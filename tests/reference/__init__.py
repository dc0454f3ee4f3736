"""The mathematics in plain float64 NumPy, which the engine's `exact` arithmetic is held to.

Nothing here imports colibri_py, and no function changes its arguments. tests/test_reference.py
holds this package in turn to values from the models' own code.
"""
