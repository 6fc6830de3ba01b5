"""What a run keeps: its folder, and its checkpoints."""
