"""Quantised weights: their one representation, the rounding that makes them, and the matmul that reads them."""
