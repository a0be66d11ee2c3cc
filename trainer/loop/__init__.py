"""The training loop, which knows no algorithm by name."""
