"""Train GRPO.

    L = mean(−min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) + kl_coef (r − 1 − log r))

with A = (R − group mean) / group std, ρ = π / π_old and r = π_ref / π.

Inside the environment (`scripts/run bash`):

    python scripts/grpo.py CartPole-v1
    python scripts/grpo.py CartPole-v1 --average episodes --kl-coef 0.05 --steps 100000
    python scripts/grpo.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/grpo.py mine.py
    caffepg train mine:GRPO CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "grpo", *sys.argv[1:]]))
