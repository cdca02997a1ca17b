"""Train TRPO.

    maximise mean(ρ A), subject to mean(KL(π ‖ π_old)) < target_kl

ρ is π / π_old, and A is the advantage. The step is the natural gradient, with a line search.

Inside the environment (`scripts/run bash`):

    python scripts/trpo.py CartPole-v1
    python scripts/trpo.py Pendulum-v1 --target-kl 0.02
    python scripts/trpo.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/trpo.py mine.py
    caffepg train mine:TRPO CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "trpo", *sys.argv[1:]]))
