"""`python -m tabload`."""

import sys

from tabload.cli import main

if __name__ == "__main__":
    sys.exit(main())
