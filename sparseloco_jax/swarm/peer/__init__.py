"""A peer: its rounds, its thread, `Exchange`, and the trainer's transport."""
