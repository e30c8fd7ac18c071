"""Finds the convolutions and matrix products of untraced code while it runs. Start reading at ``products.py``."""
