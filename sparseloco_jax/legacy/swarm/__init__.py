"""The buckets and journals of ed5219e and 0783f1b: reading them, and bringing them to today's."""
