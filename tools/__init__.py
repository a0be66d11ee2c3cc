"""Benchmarks, learning checks and chaos runs. They are not installed with the package."""
