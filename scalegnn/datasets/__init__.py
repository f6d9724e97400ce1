"""`load`, named data sets, file readers and the synthetic generator."""
