"""Whether a variant gives the baseline's answer."""
