"""A model's outputs for any nodes, their scores, and their export."""
