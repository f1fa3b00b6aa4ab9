"""`python -m llamalab` is the `llamalab` command."""

import sys

from llamalab.cli import main

if __name__ == "__main__":
    sys.exit(main())
