"""Train A2C: python scripts/a2c.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/a2c.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "a2c", *sys.argv[1:]]))
