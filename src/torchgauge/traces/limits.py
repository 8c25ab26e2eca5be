"""What the reader refuses. Each limit is far above real use; docs/traces.md states them."""

MIB = 1 << 20

TRACE_BYTES = 64 << 30
"""The text of one trace, after decompression."""

EXPANSION = 500
"""Decompressed over compressed size. Real traces reach about 35."""

EXPANSION_GRACE_BYTES = 128 * MIB
"""Text that is read whatever its expansion."""

EVENT_BYTES = 32 * MIB
"""One event, and likewise the metadata before or after the event list."""

JSON_DEPTH = 200
"""Arrays and objects within one another."""
