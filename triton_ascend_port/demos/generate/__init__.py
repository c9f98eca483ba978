"""Generate text with a Llama-family checkpoint, through the whole library.

Read `loop`, then `llama` and `cache`. `tensor_parallel` and `disaggregated` spread the model over ranks, and
`comparing` sets it beside transformers.
"""
