"""Train C51: python scripts/c51.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/c51.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "c51", *sys.argv[1:]]))
