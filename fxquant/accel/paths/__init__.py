"""One file for each fast path. Its predicate ``applies`` holds all conditions under which the path is taken."""
