"""The Trainer, tasks, exact inference and measurements."""
