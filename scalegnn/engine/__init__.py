"""The Run, and the one training loop that takes its steps."""
