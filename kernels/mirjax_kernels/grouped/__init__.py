"""A matmul in which each group of rows has its own matrix: one API, a float64 reference and four back ends."""
