"""VAEs, GANs and energy-based models."""
