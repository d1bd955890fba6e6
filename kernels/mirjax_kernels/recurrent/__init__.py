"""Gated DeltaNet over a pool of state slots: one API, a float64 reference and the rule in plain XLA."""
