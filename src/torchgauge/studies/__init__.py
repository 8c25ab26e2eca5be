"""The built-in workloads, written as a user would write them. `torchgauge studies` lists them."""
