"""Time and memory without running: a capture, its log, and the prices of devices."""
