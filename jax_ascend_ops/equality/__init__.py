"""TensorEqual."""
