"""Runs every sweep, taking their cases in turns so that a budget is shared fairly."""

import sys

from .cases import SWEEPS
from .sweep import main

sys.exit(main(*SWEEPS))
