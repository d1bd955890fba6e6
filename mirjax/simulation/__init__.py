"""The simulator: the real scheduler on a virtual clock, with requests from a trace and step times from a cost model."""

from mirjax.simulation.api import simulate
from mirjax.simulation.cost import CostModel, Fit, Roofline
from mirjax.simulation.presets import DEVICES, MODELS, DeviceSpec, ModelSpec
from mirjax.simulation.report import Latency, Record, Report
from mirjax.simulation.steps import Step, read_steps, write_steps
from mirjax.simulation.synthetic import LogNormal, Synthetic, Uniform
from mirjax.simulation.traces import read_trace
from mirjax.simulation.usage import Imbalance, Replica, Usage
from mirjax.simulation.workload import Block, TraceRequest

__all__ = [
    "DEVICES",
    "MODELS",
    "Block",
    "CostModel",
    "DeviceSpec",
    "Fit",
    "Imbalance",
    "Latency",
    "LogNormal",
    "ModelSpec",
    "Record",
    "Replica",
    "Report",
    "Roofline",
    "Step",
    "Synthetic",
    "TraceRequest",
    "Uniform",
    "Usage",
    "read_steps",
    "read_trace",
    "simulate",
    "write_steps",
]
