"""Attention over paged K and V, with a dense reference and a module for each back end, and within packed segments."""
