"""Every operator in plain torch, for tests to compare against. Imports nothing else from this package."""
