"""The optax transformations, and the presets built from them."""
