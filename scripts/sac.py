"""Train SAC.

    critic:  ½ Σ (Q(s, a) − r − γ (min Q̄(s′, a′) − α log π(a′|s′)))²
    actor:   α log π(a|s) − min Q(s, a)

Q̄ is the target critic. The temperature α is learnt, so that the entropy reaches a target.

Inside the environment (`scripts/run bash`):

    python scripts/sac.py Pendulum-v1
    python scripts/sac.py Pendulum-v1 --ent-coef 0.2 --net-arch 256 256
    python scripts/sac.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/sac.py mine.py
    caffepg train mine:SAC Pendulum-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "sac", *sys.argv[1:]]))
