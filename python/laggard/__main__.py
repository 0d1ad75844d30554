"""Runs the `laggard` program, as in `torchrun -m laggard probe`. A probe then uses this Python's PyTorch."""

import os
import sys
from importlib.metadata import files

(program,) = (str(file.locate()) for file in files("laggard") or [] if file.name == "laggard")
os.environ.setdefault("LAGGARD_PYTHON", sys.executable)
os.execv(program, [program, *sys.argv[1:]])
