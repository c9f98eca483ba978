"""Generate text with a Llama-family checkpoint, through the whole library.

Read `loop`, then `llama` and `cache`. `splitting` spreads the model over ranks, and `comparing` sets it beside
transformers.
"""
