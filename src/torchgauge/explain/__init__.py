"""The breakdown of a step, and why one step takes another time than another."""
