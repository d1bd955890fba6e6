"""Attention over paged K and V: one API, a dense reference and a module for each back end."""
