"""A batch under `torch.compile`.

The handlers in `ops` read the items' sizes, which would tie a graph to them. Traced code instead sees a batch
of sequences as one long item. It takes the operations that cannot tell the difference, and attention. Any
other ends the graph, and runs eagerly.
"""

from . import methods  # noqa: F401
