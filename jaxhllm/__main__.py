"""`python -m jaxhllm` is the command line."""

import sys

from jaxhllm.cli import main

if __name__ == "__main__":
    sys.exit(main())
