"""What `register` gives any operator, shown on small ones."""

import pytest
import torch
from torch import Tensor

from tests.support.operators import OperatorCalls, opcheck
from triton_ascend_port.runtime.operators import register

calls = []


def _like(x, tag):
    return x.new_empty(x.shape)


def _doubled(x: Tensor, tag: int) -> Tensor:
    calls.append(tag)
    return (2 * x).contiguous()


example_pure = register("example_pure", fake=_like)(_doubled)
example_ordered = register("example_ordered", fake=_like, ordered=True)(_doubled)


@register("example_send", fake=lambda x, tag: None, ordered=True)
def example_send(x: Tensor, tag: int) -> None:
    calls.append(tag)


@register("example_pair", fake=lambda xs, y: (xs[0].new_empty(xs[0].shape, dtype=torch.int8), xs[0].new_empty(())))
def example_pair(xs: list[Tensor], y: Tensor | None) -> tuple[Tensor, Tensor]:
    return xs[0].to(torch.int8), sum(x.sum() for x in xs)


@register("example_write", writes=("cache",))
def example_write(x: Tensor, cache: Tensor) -> None:
    cache.detach()[: len(x)] = x


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    calls.clear()


def compiled(function, backend):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True) if backend else function


def test_opcheck():
    x = torch.randn(3, 4)

    def everything():
        example_pure(x, 1), example_ordered(x, 2), example_send(x, 3), example_pair([x, x], None)
        example_write(x, torch.zeros(5, 4))

    assert len(opcheck(everything)) == 5


def test_an_eager_call_skips_the_dispatcher():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        example_pure(torch.ones(2), 0)
    assert not [event for event in profile.events() if "example_pure" in event.name]
    with OperatorCalls() as seen:
        example_pure(torch.ones(2), 0)
    assert len(seen.calls) == 1


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_ordered_calls_survive_in_order_and_others_do_not(backend, needs_gradient):
    def step(x):
        example_ordered(x, 1)
        example_pure(x, 2)
        example_send(x, 3)
        example_ordered(x, 1)
        return example_ordered(x, 4)

    x = torch.ones(3, requires_grad=needs_gradient)
    assert compiled(step, backend)(x).tolist() == [2, 2, 2]
    assert calls == [1, 3, 1, 4]


def through_a_write(x):
    cache = torch.zeros(8, 4)
    example_write(x, cache)
    return cache.sum()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: example_pure(x, 0),
        lambda x: example_ordered(x, 0),
        lambda x: example_pair([torch.ones(2), x], None)[1],
        through_a_write,
    ],
)
def test_backward_raises_even_beside_a_residual_path(function, backend):
    x = torch.randn(3, 4, requires_grad=True)
    y = compiled(lambda x: x + function(x), backend)(x)
    assert torch.equal(y.detach(), x.detach() + function(x.detach()))
    with pytest.raises(RuntimeError, match=r"example_\w+ is an inference operator"):
        torch.autograd.grad(y.sum(), x)


def test_a_result_with_history_can_be_changed_in_place():
    assert example_pure(torch.ones(2, requires_grad=True), 0).add_(1).tolist() == [3, 3]


def test_any_cache_can_be_written_with_gradients_enabled_and_keeps_no_chain():
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        made_for_inference = torch.zeros(2)
    plain = torch.zeros(2)
    for cache in (plain, torch.zeros(2, 2).unbind()[0], torch.zeros(2, 2)[1], torch.nn.Parameter(torch.zeros(2))):
        example_write(x, cache)
        first = cache.grad_fn
        example_write(2 * x, cache)
        assert cache.tolist() == [2, 2]
        assert cache.grad_fn is first
    assert plain.requires_grad
    assert example_pure(made_for_inference, 0).tolist() == [0, 0]
