"""Read, nest, link, tabulate, diagnose and compare PyTorch profiler traces, without torch."""
