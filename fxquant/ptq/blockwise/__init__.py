"""Fitting one block of layers after another, by gradient descent."""
