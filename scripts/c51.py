"""Train C51.

    L = mean(−Σ m log p(s, a))

p is a softmax over atoms z, and m is the target net's, moved to r + γ z and projected onto them.

Inside the environment (`scripts/run bash`):

    python scripts/c51.py CartPole-v1
    python scripts/c51.py Acrobot-v1 --n-atoms 101 --steps 100000
    python scripts/c51.py --help

To change the algorithm, copy its file, which uses the public interface alone:

    cp caffepg/algorithms/c51.py mine.py
    caffepg train mine:C51 CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "c51", *sys.argv[1:]]))
