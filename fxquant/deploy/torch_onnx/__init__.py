"""Makes a prepared model leave Q/DQ nodes when the user's own code exports it. Start at `calls`."""
