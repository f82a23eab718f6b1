"""Metrics, experiments and benchmarks."""
