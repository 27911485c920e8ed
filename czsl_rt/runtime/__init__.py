"""Decode, encode, score: runs a model without PyTorch."""
