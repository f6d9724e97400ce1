"""Users' own tables of edges and nodes."""
