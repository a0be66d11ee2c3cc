"""Readers of other formats. Each is a `Source`, which `convert` writes as a dataset."""
