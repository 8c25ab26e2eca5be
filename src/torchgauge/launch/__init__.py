"""Cases to worker processes, here or on a cluster. Nothing in this package imports torch."""
