"""What runs inside a worker process: the only place where a workload is imported and called."""
