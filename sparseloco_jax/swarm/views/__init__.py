"""What a swarm is doing, read from its store alone."""
