"""Making a step faster from outside: torch.compile and CUDA graphs."""
