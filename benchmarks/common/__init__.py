"""Models, data loaders, the training loop and the runner that the studies share."""
