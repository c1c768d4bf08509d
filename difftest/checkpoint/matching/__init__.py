"""Match a checkpoint's tensors to the model that its config builds, and find renames and config fixes."""
