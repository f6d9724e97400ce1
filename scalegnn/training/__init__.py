"""The Trainer: epochs, validation, callbacks, checkpoints and saved runs."""
