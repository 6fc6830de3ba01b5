"""The trainer as a peer. Only this part of the swarm loads the trainer, and with it Flax."""
