"""Puts the programs and the plugin in the wheel."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("laggard", "laggard-agent")
PLUGIN = "libnccl_profiler_laggard.so"


class Programs(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.system() != "Linux" or not shutil.which("cargo"):
            raise RuntimeError("building Laggard's wheel needs Linux and Rust; a built wheel needs only Linux")
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        script = Path(__file__).with_name("compile")
        built = Path(subprocess.check_output([script], env={**os.environ, "PATH": path}, text=True).strip())
        build_data["shared_scripts"] = {str(built / name): name for name in PROGRAMS}
        build_data["force_include"][str(built / PLUGIN)] = f"laggard/{PLUGIN}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_17_{platform.machine()}.manylinux2014_{platform.machine()}"
