"""Speed and resources of the operators. Run from a checkout: `python -m perf.<name>`."""
