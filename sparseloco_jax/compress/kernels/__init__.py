"""Pallas kernels for the full tiles of a leaf. Only `dispatch` may be imported eagerly."""
