"""The checks of `scripts/accept.py`."""
