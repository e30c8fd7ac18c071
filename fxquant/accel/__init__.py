"""The fast paths."""
