"""The budget, and the plan that fits a model into it."""
