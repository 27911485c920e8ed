"""Shortlists, ranking, calibration and the evaluation protocol, as functions on arrays."""
