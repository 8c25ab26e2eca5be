"""What operators and steps cost on a device: pure functions of records, with no torch."""
