"""The wheel, built once and installed in a fresh environment outside the checkout.

LAGGARD_PYTHON names a Python with another PyTorch.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT, SERVICES

TOOLS = SERVICES / "wheel-tools/bin"
PYTHON = os.environ.get("LAGGARD_PYTHON", SERVICES / "pytorch/bin/python")
# The tests' own modules must not reach a job.
CLEAN = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@functools.cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="laggard-wheel-"))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def run(*command):
    return subprocess.check_output(command, env={**os.environ, **CLEAN}, text=True, cwd=scratch())


@functools.cache
def built():
    run(TOOLS / "pip", "wheel", "--no-index", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", ".", ROOT)
    (wheel,) = scratch().glob("laggard-*.whl")
    return wheel


@functools.cache
def installed():
    """The `bin` of an environment that has the wheel, and sees the packages of PYTHON."""
    programs = scratch() / "environment/bin"
    run(PYTHON, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-index", built())
    ask = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
    Path(run(programs / "python", "-c", ask), "torch.pth").write_text(run(PYTHON, "-c", ask))
    return programs


@functools.cache
def torch_version():
    text = run(installed() / "python", "-c", "import torch; print(torch.__version__)")
    return tuple(int(part) for part in text.split(".")[:2])
