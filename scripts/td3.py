"""Train TD3.

    critic:  Σ (Q(s, a) − r − γ min Q̄(s′, a′))²
    actor:   −Q₁(s, μ(s))

Q̄ is the target critic, and a′ is the target actor's action with clipped noise.

Inside the environment (`scripts/run bash`):

    python scripts/td3.py Pendulum-v1
    python scripts/td3.py Pendulum-v1 --action-noise ornstein-uhlenbeck --noise-std 0.5
    python scripts/td3.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/td3.py mine.py
    caffepg train mine:TD3 Pendulum-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "td3", *sys.argv[1:]]))
