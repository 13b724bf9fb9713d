"""Off-policy reinforcement learning."""
