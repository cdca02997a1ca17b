"""Train RLOO: python scripts/rloo.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/rloo.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "rloo", *sys.argv[1:]]))
