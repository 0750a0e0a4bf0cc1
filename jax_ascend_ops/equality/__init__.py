"""`tensor_equal`, which is CANN's TensorEqual."""
