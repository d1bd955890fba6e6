"""Routed experts as grouped matmuls, with weights in floats or in MXFP4."""
