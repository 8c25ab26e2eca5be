"""What is known about each operator: its class, and the work that it does."""
