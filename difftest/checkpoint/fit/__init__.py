"""How a checkpoint's tensors fit the architecture that its config builds, and what would make them fit."""
