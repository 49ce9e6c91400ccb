"""Standard errors for a fitted model."""
