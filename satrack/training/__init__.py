"""The training loop, losses, distillation and recipes."""
