"""Train GRPO: python scripts/grpo.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/grpo.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "grpo", *sys.argv[1:]]))
