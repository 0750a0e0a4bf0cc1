"""The commands of `python -m jax_ascend_ops`: check, bench, tune, trial and info."""
