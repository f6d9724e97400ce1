"""What the machine has, and what this process uses of it."""
