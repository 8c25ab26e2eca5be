"""One function per command. Each returns the record that the command prints and saves."""
