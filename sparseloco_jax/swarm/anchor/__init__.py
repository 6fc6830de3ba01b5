"""The sharded state: its integer average, its outer step, its hashes and its snapshots."""
