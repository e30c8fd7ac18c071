"""Passes that rewrite or analyse the graph of a region, one to a file."""
