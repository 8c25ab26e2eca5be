"""Timing the variants of a point, and what the times mean."""
