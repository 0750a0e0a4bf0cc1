"""Whether a predicate holds for any pair of elements, with early exit."""
