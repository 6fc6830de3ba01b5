"""Pallas kernels for the full tiles of a leaf. Only `choice` may be imported eagerly."""
