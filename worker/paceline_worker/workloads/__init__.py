"""What a job can run: a trainer, a prediction, or a script."""
