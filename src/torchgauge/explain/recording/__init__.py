"""Capturing marked steps with torch's profiler."""
