"""What weights a model has, and how they are loaded and prepared."""
