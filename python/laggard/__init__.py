"""Laggard finds the rank that slows a distributed training job. Start with `laggard run --help`."""

from pathlib import Path

from laggard_hook import enable

__all__ = ["enable", "plugin_path"]


def plugin_path() -> Path:
    """The NCCL plugin, for `NCCL_PROFILER_PLUGIN`."""
    return Path(__file__).with_name("libnccl_profiler_laggard.so")
