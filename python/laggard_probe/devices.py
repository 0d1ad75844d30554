"""Which devices a host has, and what is near each. PyTorch's ROCm build calls AMD's GPUs `cuda` too."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

import torch


def interfaces() -> list[str]:
    """A host with no GPU has one device for each of these, or one if there is none."""
    return list(filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")))


class Survey:
    def describe(self, use_cpu: bool) -> dict[str, Any]:
        """Reading a GPU's properties makes no context on it, so a job there loses no memory."""
        count = 0 if use_cpu or not torch.cuda.is_available() else torch.cuda.device_count()
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
        return {
            "is_gpu": bool(gpus),
            "model": ", ".join(sorted({gpu.name for gpu in gpus})) or processor(),
            "pytorch": str(torch.__version__),
            "uuids": [str(getattr(gpu, "uuid", "")) for gpu in gpus] or [""] * max(1, len(interfaces())),
        }


def processor() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()} ({torch.get_num_threads()} threads)"


def pci_folder(index: int) -> Path | None:
    """A GPU's folder in sysfs. Older PyTorch releases do not give its address."""
    gpu = torch.cuda.get_device_properties(index)
    if not hasattr(gpu, "pci_domain_id"):
        return None
    folder = Path(f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    return folder.resolve() if folder.exists() else None


def stay_near(folder: Path) -> None:
    """Keeps to the processors beside a GPU. A copy through the other socket is slower, by chance and not by fault."""
    mask = int((folder / "local_cpus").read_text().replace(",", ""), 16)
    near = {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}
    if near:
        os.sched_setaffinity(0, near)


def nearest_port(folder: Path, sysfs: Path = Path("/sys")) -> str | None:
    """The RDMA device that NCCL prefers for a GPU, if one is nearer to it on the PCI tree than all others."""
    shared = {
        port.name: len(Path(os.path.commonpath([folder, (port / "device").resolve()])).parts)
        for port in sysfs.glob("class/infiniband/*")
    }
    most = max(shared.values(), default=0)
    nearest = [name for name, parts in shared.items() if parts == most]
    # Those that share no more than this are under different root complexes.
    return nearest[0] if len(nearest) == 1 and most > len((sysfs / "devices").parts) else None
