"""Train TQC.

    critic:  the quantile Huber loss towards the pooled target quantiles, without the highest
    actor:   α log π(a|s) − the mean of all quantiles

The temperature α is learnt as in SAC.

Inside the environment (`scripts/run bash`):

    python scripts/tqc.py Pendulum-v1
    python scripts/tqc.py Pendulum-v1 --ent-coef 0.2 --net-arch 256 256
    python scripts/tqc.py --help

To change the algorithm, copy its file, which uses only the public interface:

    cp caffepg/algorithms/tqc.py mine.py
    caffepg train mine:TQC Pendulum-v1
"""

import sys

from caffepg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "tqc", *sys.argv[1:]]))
