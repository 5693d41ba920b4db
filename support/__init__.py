"""All that the post's method does not need. Nothing here imports a model, a training loop or a command."""
