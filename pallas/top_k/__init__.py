"""A kernel that finds the positions of the highest scores of each row, in order."""
