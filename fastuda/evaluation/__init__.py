"""Metrics, label-free scores and the report."""
