"""The protocol over an object store."""
