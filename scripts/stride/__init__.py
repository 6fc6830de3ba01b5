"""The search for an outer step that needs no tuning. See `__main__`."""
