"""Keras 3 layers, models and policy heads."""
