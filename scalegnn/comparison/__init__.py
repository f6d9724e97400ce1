"""Running the techniques side by side."""
