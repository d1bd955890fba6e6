"""Published peak bandwidth and FLOPs, by a device's exact name, since variants of one chip differ widely."""

from typing import NamedTuple

from mirjax.simulation.presets import DEVICES


class Peaks(NamedTuple):
    """Memory bandwidth in bytes a second, and dense 16-bit FLOPs a second. None means unknown."""

    bandwidth: float | None = None
    flops: float | None = None


_PRESETS = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA A100-SXM4-80GB": "a100",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
}
_PEAKS = {kind: Peaks(DEVICES[name].bandwidth, DEVICES[name].flops) for kind, name in _PRESETS.items()} | {
    "NVIDIA B200": Peaks(8000e9, 2250e12),
    "NVIDIA H200": Peaks(4800e9, 989e12),
    "NVIDIA H100 NVL": Peaks(3900e9, 835e12),
    "NVIDIA H100 PCIe": Peaks(2000e9, 756e12),
    "NVIDIA A100 80GB PCIe": Peaks(1935e9, 312e12),
    "NVIDIA A100-SXM4-40GB": Peaks(1555e9, 312e12),
    "NVIDIA A100-PCIE-40GB": Peaks(1555e9, 312e12),
    "NVIDIA L40S": Peaks(864e9, 362e12),
    "NVIDIA L4": Peaks(300e9, 121e12),
    "Tesla T4": Peaks(320e9, 65e12),
    "TPU v4": Peaks(1200e9, 275e12),
    "TPU v5": Peaks(2765e9, 459e12),
    "TPU v5p": Peaks(2765e9, 459e12),
}


def peaks_of(device_kind: str) -> Peaks:
    return _PEAKS.get(device_kind, Peaks())
