"""Readers of text and CSV files as people save them, and strict JSON. Batch files and traces share these."""
