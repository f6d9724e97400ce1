"""Running PyG models on blocks."""
