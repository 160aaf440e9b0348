"""Jobs for published NumPy libraries, whose code is decorated unchanged."""
