"""Array in, array out. Kernels know nothing of graphs or models, and do not check bounds."""
