"""The parts that the families share. Each names its weights, and is a function of them."""
