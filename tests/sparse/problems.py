"""Random operands."""

import torch

import triton_ascend_port as tap


def random_int8(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def random_sparse(n, k, device="cpu"):
    """Dense int8 `[n, k]` with all eleven patterns of a 2:4 group."""
    weight = tap.prune_2_4(random_int8(n, k, device=device), torch.rand(n, k, device=device))
    return weight * (torch.rand(n, k, device=device) > 0.15)


def random_vectors(m, n, device="cpu"):
    """`x_scale`, `w_scale` and `bias`."""
    x_scale, w_scale = (torch.rand(size, device=device) / 100 + 1e-3 for size in (m, n))
    return x_scale, w_scale, torch.randn(n, device=device).bfloat16()


def assert_within_one_step(actual, expected, bias=None):
    """A fused multiply-add skips one fp32 rounding before the bias, which can move the final rounding by a step."""
    skipped = 0 if bias is None else torch.finfo(torch.float32).eps * float(bias.abs().max())
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(expected.dtype).eps, atol=skipped)
