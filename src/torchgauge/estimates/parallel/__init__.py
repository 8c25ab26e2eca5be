"""Estimating one rank of a job of several GPUs.

`pretence/` runs the code as that rank, and logs its collectives and streams. The rest prices such a log.
"""
