"""A sample of the calibration data, as batches that can be replayed in any order."""
