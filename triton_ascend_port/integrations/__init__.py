"""Other libraries. Nothing here is imported until asked for."""
