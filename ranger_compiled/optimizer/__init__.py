"""The `torch.optim` facade: groups, state and checkpoints."""
