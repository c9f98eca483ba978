"""Device code. `attend.py` holds the attention loop, and each other file one thing that the loop asks for."""
