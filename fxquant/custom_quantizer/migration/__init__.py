"""Loads state that was saved under other names: by an earlier release, or before the model's source was edited."""
