"""An optimiser's step on the rows of a table that a batch names, fused with their gradient."""
