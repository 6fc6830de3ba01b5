"""Conversations to tokens, through a tokenizer's own template."""
