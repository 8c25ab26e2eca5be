"""What a workload file uses: the decorator, the long form of a step, and the way to skip a case."""

from torchgauge.workloads.definition import Workload, workload
from torchgauge.workloads.step import Skip, Step

__all__ = ["Skip", "Step", "Workload", "workload"]
