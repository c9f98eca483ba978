"""The pieces of a matmul kernel, each written once."""
