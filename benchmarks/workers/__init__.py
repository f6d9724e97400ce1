"""One measurement each, in a process of its own. The peers' workers import nothing from scalegnn."""
