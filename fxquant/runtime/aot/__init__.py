"""Native libraries for machines without Python."""
