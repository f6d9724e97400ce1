"""One small graph, under three kinds of ids. With ids from 0 or 1, row numbers can pass for ids."""

IDS = {"from 0": range(6), "from 1": range(1, 7), "words": ["ann", "bo", "cy", "di", "ed", "flo"]}
_EDGES = [(0, 2, 0.5), (0, 1, 1.5), (1, 2, 2.0), (1, 4, 0.25), (2, 3, 3.0), (3, 4, 1.0), (4, 5, 2.5), (5, 0, 4.0)]
_NODES = [(2, "x"), (0, "y"), (1, "y"), (5, "z"), (3, "x"), (4, "z")]


def edges_of(kind):
    """Source, target and weight."""
    return [(IDS[kind][a], IDS[kind][b], weight) for a, b, weight in _EDGES]


def nodes_of(kind):
    """User and group, in another order than that of the ids."""
    return [(IDS[kind][node], group) for node, group in _NODES]
