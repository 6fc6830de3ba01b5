"""Adapters for other trainers. Each module imports its framework, so none is imported here."""
