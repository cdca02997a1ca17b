"""Train DDPG.

    critic:  (Q(s, a) − r − γ Q̄(s′, μ̄(s′)))²
    actor:   −Q(s, μ(s))

Q̄ and μ̄ are the target critic and the target actor.

Inside the environment (`scripts/run bash`):

    python scripts/ddpg.py Pendulum-v1
    python scripts/ddpg.py Pendulum-v1 --action-noise normal --noise-std 0.2
    python scripts/ddpg.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/ddpg.py mine.py
    caffepg train mine:DDPG Pendulum-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "ddpg", *sys.argv[1:]]))
