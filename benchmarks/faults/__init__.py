"""Whether a disturbed job ends with the same model."""
