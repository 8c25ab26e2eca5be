"""Worker processes: the fork server, and typed calls into them."""
