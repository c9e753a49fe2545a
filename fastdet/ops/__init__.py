"""One file an op: check, allocate, launch, and register with torch.library."""
