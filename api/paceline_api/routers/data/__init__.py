"""What jobs start from: datasets and models."""
