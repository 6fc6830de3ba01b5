"""What the files of other tools mean."""
