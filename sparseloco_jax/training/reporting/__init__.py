"""What a run shows: progress, trackers, charts and reports."""
