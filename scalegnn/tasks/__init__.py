"""What is learned: a task's items, its loss and its metrics."""
