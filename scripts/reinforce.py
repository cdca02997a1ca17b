"""Train REINFORCE.

    L = −Σ (G − b) log π(a|s) / episodes

G is the reward-to-go or the whole episode's return, and b is 0, a running mean or V(s).

Inside the environment (`scripts/run bash`):

    python scripts/reinforce.py CartPole-v1
    python scripts/reinforce.py CartPole-v1 --baseline value --select gather --steps 50000
    python scripts/reinforce.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/reinforce.py mine.py
    caffepg train mine:REINFORCE CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "reinforce", *sys.argv[1:]]))
