"""Objects in a bucket or a directory: requests, retries, bulk transfers and pruning."""
