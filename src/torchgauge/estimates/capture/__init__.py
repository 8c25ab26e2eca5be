"""Running a workload on fake tensors, to log what a step would do without doing it.

A fake tensor here is an ordinary CPU tensor whose storage is address space with no memory behind it.
Libraries therefore take the paths that they take in a real eager run, which they do not for a subclass.
"""
