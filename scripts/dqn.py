"""Train DQN.

    L = mean(huber(r + γ max Q̄(s′, a′) − Q(s, a)))

Q̄ is the target net. With --double-q, the online net chooses a′.

Inside the environment (`scripts/run bash`):

    python scripts/dqn.py CartPole-v1
    python scripts/dqn.py Acrobot-v1 --double-q --n-steps 3
    python scripts/dqn.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/dqn.py mine.py
    caffepg train mine:DQN CartPole-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "dqn", *sys.argv[1:]]))
