"""Run frontier mixture-of-experts models on hardware you own."""
