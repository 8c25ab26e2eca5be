"""Our own captures as tables, and as explanations of a gap that was measured without the profiler."""
