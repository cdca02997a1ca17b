"""Train Q actor-critic: python scripts/qac.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/qac.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "qac", *sys.argv[1:]]))
