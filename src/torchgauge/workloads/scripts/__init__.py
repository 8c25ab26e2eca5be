"""A script that was not written for torchgauge, as a step: `planning` lists its cases, `running` runs one."""
