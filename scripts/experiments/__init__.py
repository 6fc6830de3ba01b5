"""Named experiments: tuned, seeded, resumable, and drawn from their stored results."""
