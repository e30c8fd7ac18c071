"""One package for each outside framework. Each needs its framework, and is imported only on request."""
