"""Comparing exported files with the simulation, layer by layer and whole, and with float. Start at `verify`."""
