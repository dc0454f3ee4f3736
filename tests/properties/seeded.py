"""Settings that make a property test quick. tests/conftest.py seeds it."""

from hypothesis import HealthCheck, settings

seeded = settings(
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
