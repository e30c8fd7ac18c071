"""One file for each fast path. A path is taken only where its ``@fast_path`` predicate holds."""
