"""Train A2C.

    L = mean(−A log π(a|s) + vf_coef (V(s) − target)² − ent_coef H)

A comes from GAE(λ), TD(0), an n-step return or whole episodes, and the target is A + V.

Inside the environment (`scripts/run bash`):

    python scripts/a2c.py CartPole-v1
    python scripts/a2c.py Acrobot-v1 --n-steps 32 --advantage n_step --return-steps 8
    python scripts/a2c.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/a2c.py mine.py
    caffepg train mine:A2C CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "a2c", *sys.argv[1:]]))
