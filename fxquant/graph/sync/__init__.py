"""Keeps the graphs of a prepared model in step with what the user does to it. Start at ``live_region.py``."""
