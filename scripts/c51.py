"""Train C51.

    L = mean(−Σ m log p(s, a))

p is a softmax over the atoms z. m is the target net's distribution, shifted to r + γ z and
projected back onto the atoms.

Inside the environment (`scripts/run bash`):

    python scripts/c51.py CartPole-v1
    python scripts/c51.py Acrobot-v1 --n-atoms 101 --steps 100000
    python scripts/c51.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/c51.py mine.py
    caffepg train mine:C51 CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "c51", *sys.argv[1:]]))
