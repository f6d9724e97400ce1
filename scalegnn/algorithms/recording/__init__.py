"""Running a model's forward pass on a tiny graph, and writing down each call that it makes."""
