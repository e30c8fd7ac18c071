"""Workflows, each a pipeline of what the packages below provide."""
