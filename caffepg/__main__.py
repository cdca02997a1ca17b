"""Runs the command line as `python -m caffepg`."""

import sys

from caffepg.cli import main

sys.exit(main())
