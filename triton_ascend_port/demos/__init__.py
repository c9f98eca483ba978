"""Programs that show the operators at work: run them with `python -m` or `torchrun -m`."""
