"""Train REINFORCE: python scripts/reinforce.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/reinforce.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "reinforce", *sys.argv[1:]]))
