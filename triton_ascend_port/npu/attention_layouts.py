"""Ascend's layouts and cache forms, as views in the order that `fused_attention` takes."""

from torch import Tensor

from ..runtime.checks import check_tensor

# input_layout: (the inputs' layout, the output's)
LAYOUTS = {
    name: (name.split("_")[0], name.split("_")[-1])
    for name in (
        *("BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
        *("TND", "TND_NTD", "NTD", "NTD_TND", "NSD"),
    )
}
PACKED = ("TND", "NTD")


def native(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """`[batch, seq, heads, dim]`, or `[tokens, heads, dim]` from a packed layout."""
    stated = f"{name}, by input_layout {layout}{' and the number of heads given' if 'N' in layout else ''},"
    check_tensor(stated, tensor, shape=[heads if axis == "N" else axis for axis in layout])
    if layout == "BSH":
        return _split_heads(name, tensor, heads)
    if layout == "NBSD":
        return tensor.permute(1, 2, 0, 3)
    if layout == "NSD":
        tensor = tensor[None]
    return tensor if layout in ("BSND", "TND") else tensor.transpose(-3, -2)


def one_sequence(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """`[tokens, heads, dim]` from a tensor with a batch size of 1."""
    tokens = native(name, tensor, layout, heads)
    if tokens.ndim == 4 and tokens.shape[0] != 1:
        raise ValueError(f"{name} must have a batch size of 1, got {list(tensor.shape)}")
    return tokens[0] if tokens.ndim == 4 else tokens


def shared_prefix(name: str, tensor: Tensor, layout: str, heads: int, is_paged: bool) -> Tensor:
    """`[tokens, heads, dim]`. Upstream has no prefix for packed or paged keys, so each natural spelling is taken."""
    spellings = [layout, *{"TND": ["BSND"], "NTD": ["BNSD"]}.get(layout, []), *["BSH", "BNSD"] * is_paged]
    errors = []
    for spelling in spellings:
        try:
            return one_sequence(name, tensor, spelling, heads)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def shape_in(layout: str, batch: int, tokens: int, heads: int, dim: int) -> list[int]:
    sizes = {"B": batch, "S": tokens, "T": tokens, "N": heads, "D": dim, "H": heads * dim}
    return [sizes[axis] for axis in layout]


def paged(name: str, cache: Tensor, heads: int, block_size: int) -> Tensor:
    """`[blocks, block_size, heads, dim]`, with `dim` in two axes for the NZ form. The rank says which form it is."""
    check_tensor(name, cache)
    name = f"{name}, with block_size {block_size} and {heads} KV heads,"
    if cache.ndim == 5:
        check_tensor(name, cache, shape=("blocks", heads, "D / D0", block_size, "D0"))
        return cache.permute(0, 3, 1, 2, 4)
    if cache.ndim == 4:
        check_tensor(name, cache, shape=("blocks", heads, block_size, "D"))
        return cache.transpose(1, 2)
    check_tensor(name, cache, shape=("blocks", block_size, "H"))
    return _split_heads(name, cache, heads)


def _split_heads(name: str, tensor: Tensor, heads: int) -> Tensor:
    width = tensor.shape[2]
    if width % heads:
        raise ValueError(f"{name} has a last size of {width}, which must be a multiple of its {heads} heads")
    return tensor.view(*tensor.shape[:2], heads, width // heads)
