"""The dot product of each position's row with its bag's cotangent."""
