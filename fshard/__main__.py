"""`python -m fshard`."""

import sys

from fshard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
