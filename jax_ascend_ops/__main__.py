"""The entry point of `python -m jax_ascend_ops`."""

import sys

from jax_ascend_ops.harness.cli import main

if __name__ == "__main__":
    sys.exit(main())
