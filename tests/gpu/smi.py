"""What `nvidia-smi` says of one GPU, under the names and in the units of the agent's metrics."""

import re
import subprocess
import xml.etree.ElementTree as xml

COUNTERS = "clocks_event_reasons_counters/clocks_event_reasons_counters_"
ECC = "ecc_errors/volatile/"
# A quantity is the sum of those of its elements that this driver has, times a scale.
ELEMENTS = {
    # Before driver 570 there is one figure for power, which on some GPUs is a mean over a second.
    "power_watts": (1, "gpu_power_readings/instant_power_draw", "gpu_power_readings/power_draw"),
    "utilization_ratio": (0.01, "utilization/gpu_util"),
    "sm_clock_hertz": (1e6, "clocks/sm_clock"),
    "temperature_celsius": (1, "temperature/gpu_temp"),
    "pcie_generation": (1, "pci/pci_gpu_link_info/pcie_gen/current_link_gen"),
    "pcie_lanes": (1, "pci/pci_gpu_link_info/link_widths/current_link_width"),
    "pcie_replays_total": (1, "pci/replay_counter"),
    "throttled_seconds_total power_cap": (1e-6, COUNTERS + "sw_power_cap"),
    "throttled_seconds_total sw_thermal": (1e-6, COUNTERS + "sw_therm_slowdown"),
    "throttled_seconds_total hw_thermal": (1e-6, COUNTERS + "hw_therm_slowdown"),
    "throttled_seconds_total power_brake": (1e-6, COUNTERS + "hw_power_brake"),
    "ecc_errors_total corrected": (1, ECC + "sram_correctable", ECC + "dram_correctable"),
    "ecc_errors_total uncorrected": (
        1,
        *(f"{ECC}sram_uncorrectable{kind}" for kind in ["", "_parity", "_secded"]),
        ECC + "dram_uncorrectable",
    ),
    "remapped_rows corrected": (1, "remapped_rows/remapped_row_corr"),
    "remapped_rows uncorrected": (1, "remapped_rows/remapped_row_unc"),
    "remapped_rows pending": (1, "remapped_rows/remapped_row_pending"),
    "remapped_rows failed": (1, "remapped_rows/remapped_row_failure"),
}
# The bits of NVML's mask.
THROTTLE_REASONS = {
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
for reason in THROTTLE_REASONS:
    ELEMENTS[f"throttle_reasons {reason}"] = (1, f"clocks_event_reasons/clocks_event_reason_{reason}")
# As in "Link 0: Data Tx: 8 KiB". A quantity is the sum over the links.
LINK_LINES = {
    "nvlink_bytes_total tx": (1024, "Data Tx"),
    "nvlink_bytes_total rx": (1024, "Data Rx"),
    "nvlink_errors_total replay": (1, "Replay Errors"),
    "nvlink_errors_total recovery": (1, "Recovery Errors"),
    "nvlink_errors_total crc_flit": (1, "CRC Errors"),
}
# GPM's numbers for these.
ACTIVITIES = {"sm_active_ratio": 2, "tensor_active_ratio": 5}
QUANTITIES = [*ELEMENTS, *LINK_LINES, *ACTIVITIES, "processes"]
WORDS = {"Yes": 1, "No": 0, "Active": 1, "Not Active": 0}


def ask(*options):
    """Nothing, if it does not know the options or does not answer."""
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def numbers(texts):
    """Those of the texts that are values, such as `16x`, `3.99 W` or `Yes`, but not `N/A`."""
    for text in texts:
        if text in WORDS:
            yield WORDS[text]
        elif found := re.match(r"[0-9][0-9.]*", text):
            yield float(found[0])


def parse_query(text):
    """The output of `-q -x`."""
    gpu = xml.fromstring(text).find("gpu")
    values = {}
    for name, (scale, *paths) in ELEMENTS.items():
        if parts := list(numbers(gpu.findtext(path, "") for path in paths)):
            values[name] = scale * sum(parts)
    if gpu.find("processes") is not None:
        values["processes"] = sum("C" in kind.text for kind in gpu.findall("processes/process_info/type"))
    return values


def parse_links(text):
    values = {}
    for name, (scale, label) in LINK_LINES.items():
        if parts := list(numbers(re.findall(rf"Link \d+: {label}: (\S+)", text))):
            values[name] = scale * sum(parts)
    return values


def parse_activity(line):
    """A line of `dmon`, whose last columns are GPM's."""
    cells = [] if line.startswith("#") else line.split()[-len(ACTIVITIES) :]
    return {name: value / 100 for name, cell in zip(ACTIVITIES, cells) for value in numbers([cell])}


def read(gpu):
    """The query's text, and all values but GPM's."""
    text = ask("-q", "-x", "-i", gpu)
    links = ask("nvlink", "-e", "-i", gpu) + ask("nvlink", "-gt", "d", "-i", gpu)
    return text, {**(parse_query(text) if text else {}), **parse_links(links)}


def activity_command(gpu):
    return ["nvidia-smi", "dmon", "-i", gpu, "-s", "u", "--gpm-metrics", ",".join(map(str, ACTIVITIES.values()))]
