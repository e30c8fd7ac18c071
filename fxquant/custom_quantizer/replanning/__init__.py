"""Follows the changes that the user makes to a prepared model, by planning a region or the whole model again."""
