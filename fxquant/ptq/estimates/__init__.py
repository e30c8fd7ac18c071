"""First-order estimates of the output error that rounding a tensor causes."""
