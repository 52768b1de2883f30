"""`python -m jax_xhost`, the same as `jax-xhost`."""

import sys

from jax_xhost.cli import main

if __name__ == "__main__":
    sys.exit(main())
