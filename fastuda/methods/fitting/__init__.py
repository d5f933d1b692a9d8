"""Closed-form fits on a backbone's features: the probe, and the head of `auto`. They run on the host."""
