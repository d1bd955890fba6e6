"""Bookkeeping for the KV cache: which page holds what, and who uses it. The pages' contents are on the device."""
