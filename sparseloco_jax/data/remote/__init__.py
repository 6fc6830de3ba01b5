"""Data in a bucket or on the Hugging Face hub, read as it is needed."""
