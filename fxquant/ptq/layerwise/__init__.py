"""Fitting one layer after another, in closed form."""
