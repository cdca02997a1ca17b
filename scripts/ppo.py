"""Train PPO: python scripts/ppo.py ENV [options]. --help lists the options.

The algorithm itself is caffepg/algorithms/ppo.py.
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "ppo", *sys.argv[1:]]))
