"""What peers sign and how they decide, with no store, clock or thread. Start at round.py."""
