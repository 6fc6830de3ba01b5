"""The anchor, its integer average, and what a peer keeps on disk."""
