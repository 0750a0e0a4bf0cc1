"""The arithmetic of the bag's kernels, and the backends that call them in `pallas/`."""
