"""Paged attention, with a dense reference and a module for each back end, and attention within packed segments."""
