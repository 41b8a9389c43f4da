"""The terms of a model's log joint density."""
