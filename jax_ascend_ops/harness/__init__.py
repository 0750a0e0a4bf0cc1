"""The main job, the differential check and the benchmark, behind `python -m jax_ascend_ops`."""
