import itertools

import torch

import triton_ascend_port as tap
from triton_ascend_port.reference import attention as reference


def assert_near(out, q, k, v, **options):
    """At most twice as far from the fp32 result as plain torch is in the output's dtype, plus one rounding."""
    exact, _ = reference.attention(q, k, v, **options)
    plain, _ = reference.attention(q, k, v, dtype=out.dtype, **options)
    if exact.numel():
        allowed = 2 * (plain - exact).abs().max() + max(torch.finfo(out.dtype).eps, 1e-5) * exact.abs().max()
        torch.testing.assert_close(out.float(), exact, atol=float(allowed), rtol=0)


class PagedBatch:
    """A step as a serving engine holds it, with NaN in every slot and -1 in every table entry that is unused."""

    def __init__(self, device, query_lens, kv_lens, *, heads=4, kv_heads=2, dim=64, page_size=16, width=None):
        self.device, self.page_size = device, page_size
        width = width or max(kv_lens) // page_size + 2
        self.pages = torch.randperm(len(kv_lens) * width, device=device).int().view(-1, width)
        self.table = self.pages.clone()
        self.q = torch.randn(sum(query_lens), heads, dim, device=device).half()
        self.k, self.v = torch.empty(2, self.pages.numel(), page_size, kv_heads, dim, device=device).half()
        self.lengths = tap.Lengths(*(torch.zeros(len(kv_lens) + n, dtype=torch.int32, device=device) for n in (1, 0)))
        self.fill(query_lens, kv_lens)

    def fill(self, query_lens, kv_lens):
        """Change the lengths and the contents in place."""
        self.starts, self.kv_lens = [0, *itertools.accumulate(query_lens)], kv_lens
        self.lengths.query_starts.copy_(torch.tensor(self.starts))
        self.lengths.kv_lens.copy_(torch.tensor(kv_lens))
        positions = torch.arange(self.pages.shape[1] * self.page_size, device=self.device)
        used = (positions < self.lengths.kv_lens[:, None]).view(*self.pages.shape, -1)
        self.table.copy_(self.pages.masked_fill(~used[..., 0], -1))
        for cache in (self.k, self.v):
            cache[self.pages] = torch.randn_like(cache[self.pages]).masked_fill(~used[..., None, None], torch.nan)

    def run(self, **options):
        return tap.fused_attention(
            self.q, self.k, self.v, **{"lengths": self.lengths, "page_table": self.table} | options
        )

    def check(self, out, sequences=None, **options):
        for b in range(len(self.kv_lens)) if sequences is None else sequences:
            rows = slice(*self.starts[b : b + 2])
            k, v = (reference.gather_pages(cache, self.pages[b], self.kv_lens[b]) for cache in (self.k, self.v))
            assert_near(out[rows], self.q[rows], k, v, **options)
        assert not out[self.starts[-1] :].any()
