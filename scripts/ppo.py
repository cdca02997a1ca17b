"""Train PPO.

    L = mean(−min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) + vf_coef (V(s) − target)² − ent_coef H)

with ρ = π / π_old. The sample weight of log π(a|s) is ρ A, or 0 where the clip is active.

Inside the environment (`scripts/run bash`):

    python scripts/ppo.py CartPole-v1
    python scripts/ppo.py Pendulum-v1 --net shared --ent-coef lin_0.01 --target-kl 0.02
    python scripts/ppo.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/ppo.py mine.py
    caffepg train mine:PPO CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "ppo", *sys.argv[1:]]))
