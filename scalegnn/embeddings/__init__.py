"""Learned embeddings: a table of numbers for each type of node, of which a step updates only the rows it read."""
