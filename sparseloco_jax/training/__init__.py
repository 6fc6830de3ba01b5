"""The trainer: settings, the mesh, the compiled round, checkpoints, and the one loop."""
