"""What the methods of PTQ share: the interface of a step, the data, and ways to run and to measure a model."""
