"""Train Q actor-critic.

    L = mean(−Q(s, a) log π(a|s) + vf_coef (Q(s, a) − r − γ Q(s′, a′))²)

The Q that weighs log π, and Q(s′, a′), are held constant.

Inside the environment (`scripts/run bash`):

    python scripts/qac.py CartPole-v1
    python scripts/qac.py Pendulum-v1 --normalize-advantage --steps 50000
    python scripts/qac.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/qac.py mine.py
    caffepg train mine:QAC CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "qac", *sys.argv[1:]]))
