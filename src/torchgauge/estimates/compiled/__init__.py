"""From the eager log of compiled code to what Inductor would run.

The capture runs compiled code eagerly, and marks which graph each operator would belong to. For each graph,
`building` turns the operators into values, `partition` chooses what is saved for backward, `lowering` chooses
what gets a buffer, `fusion` makes kernels, `ordering` orders them, and `rewriting` writes the new log.
The rules and their thresholds are those of AOTAutograd and Inductor.
"""
