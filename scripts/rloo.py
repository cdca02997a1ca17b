"""Train RLOO.

    L = −Σ (R − mean of the other returns in its group) log π(a|s) / episodes

R is an episode's return, and a group's episodes start from one seed.

Inside the environment (`scripts/run bash`):

    python scripts/rloo.py CartPole-v1
    python scripts/rloo.py CartPole-v1 --group-size 8 --steps 100000
    python scripts/rloo.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/rloo.py mine.py
    caffepg train mine:RLOO CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "rloo", *sys.argv[1:]]))
