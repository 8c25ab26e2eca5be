"""Pure functions from what workers observed to verdicts and findings."""
