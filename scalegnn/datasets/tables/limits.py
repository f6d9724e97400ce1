"""Limits that lie above real use, so that a wrong or hostile file is refused at once. docs/tables.md states them."""

LINE_BYTES = 16 << 20
COLUMNS = 20_000
CATEGORIES = 10_000  # of one column, the labels' included
FEATURES = 200_000
EDGE_FEATURES = 4096  # they are stored dense, for every edge
# Tables of ids and numbers shrink to a fifth or a twentieth.
UNPACKED_RATIO, UNPACKED_FREE_BYTES = 250, 256 << 20
# A Matrix Market file declares its nodes, and a wrong count must not fill the memory.
DECLARED_NODES, DECLARED_NODES_AN_ENTRY = 10_000_000, 100
