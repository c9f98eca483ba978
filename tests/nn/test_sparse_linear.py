import copy
import io
import zlib
from pathlib import Path

import pytest
import torch

import triton_ascend_port as tap
from tests.sparse.problems import assert_within_one_step
from tests.support.traffic import count_traffic
from triton_ascend_port.nn import SparseLinear
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.runtime import capture

FIXTURE = Path(__file__).parents[1] / "data/sparse/sparse_linear_v1.safetensors"


def pruned_linear(k=100, n=40, device="cpu", **options):
    linear = torch.nn.Linear(k, n, device=device, **options)
    linear.weight.data *= tap.prune_2_4(linear.weight) != 0  # which leaves -0.0 for a negative weight
    return linear


def fixture_parts():
    """A static layer that needs no random numbers."""
    row, column = torch.meshgrid(torch.arange(35), torch.arange(134), indexing="ij")
    dense = ((37 * row + 11 * column) % 256 - 128).to(torch.int8) * ((column + row * (column // 4)) % 4 < 2)
    static = torch.tensor([2**-5]), torch.tensor([-7], dtype=torch.int8)
    return dense, (torch.arange(35.0) + 1) / 4096, torch.arange(35.0).bfloat16(), *static


def static_layer():
    dense, *rest = fixture_parts()
    return SparseLinear.from_quantized(tap.SparseWeight.from_dense(dense), *rest)


@pytest.mark.parametrize(
    ("shape", "dtype", "bias"),
    [((100,), torch.float32, True), ((2, 9, 100), torch.bfloat16, True), ((3, 100), torch.half, False)],
)
def test_it_stands_in_for_a_linear_layer(device, shape, dtype, bias):
    linear, x = pruned_linear(device=device, dtype=dtype, bias=bias), torch.randn(shape, dtype=dtype, device=device)
    layer = SparseLinear.from_linear(linear)
    y = layer(x)
    expected = reference.sparse_linear(x, *reference.quantize_per_token(linear.weight.data), layer.bias)
    assert_within_one_step(y, expected, layer.bias)
    assert (y - linear(x)).norm() < 0.02 * y.norm()
    assert layer(x[None][:0]).shape == (0, *y.shape)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_chooses_the_output_dtype_as_for_a_linear_layer(device, dtype, backend):
    torch.compiler.reset()
    linear, x = pruned_linear(device=device), torch.randn(3, 100, device=device)
    layer = SparseLinear.from_linear(linear)
    call = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    exact = call(x)
    with torch.autocast(device.type, dtype):
        y = call(x)
        assert y.dtype == linear(x).dtype == dtype
    assert torch.equal(y, exact.to(dtype))
    assert call(x).dtype == torch.float32


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_model_compiles_once_for_any_number_of_tokens_and_refuses_backward(device, backend):
    torch.compiler.reset()
    layers = torch.nn.Linear(20, 134), static_layer(), torch.nn.ReLU(), SparseLinear.from_linear(pruned_linear(35, 8))
    model = torch.nn.Sequential(*layers[1:]).to(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in (((2, 3), "default"), ((5, 9), "fail_on_recompile")):
        x = layers[0](torch.randn(*shape, 20)).to(device)
        with torch.compiler.set_stance(stance):
            results = compiled(x), model(x)
        assert torch.equal(*results)
    for y in results:
        with pytest.raises(RuntimeError, match="sparse_quant_matmul is an inference operator"):
            y.sum().backward()


def test_a_row_of_zeros_gives_the_bias(device):
    layer, x = SparseLinear.from_linear(pruned_linear(device=device)), torch.randn(3, 100, device=device)
    others = layer(x)[::2]
    x[1] = 0
    assert torch.equal(layer(x)[1], layer.bias)
    assert torch.equal(layer(x)[::2], others)


def test_it_never_prunes_even_a_weight_that_would_round_to_zero():
    linear = pruned_linear()
    linear.weight.data[3, 8:12] = torch.tensor([0.5, 0, 1e-9, 0.25])
    with pytest.raises(ValueError, match="row 3, group 2"):
        SparseLinear.from_linear(linear)
    linear.weight.data[3, 8:12] = torch.tensor([0, 0, torch.inf, 0])
    with pytest.raises(ValueError, match="weight must be finite, but row 3"):
        SparseLinear.from_linear(linear)


def test_static_inputs_with_a_zero_point(device):
    x, parts = torch.randn(5, 134, device=device), [each.to(device) for each in fixture_parts()]
    assert_within_one_step(static_layer().to(device)(x), reference.sparse_linear(x, *parts), parts[2])


def test_type_casts_only_the_bias():
    layer, x = static_layer(), torch.randn(2, 134)
    expected = layer(x)
    assert torch.equal(layer.type(torch.half)(input=x), expected)
    assert layer.double().bias.dtype == torch.half  # which a kernel and a saved file can hold


def test_a_change_of_dtype_leaves_the_scales_alone(device):
    layer = SparseLinear.from_linear(pruned_linear())
    scale = layer.weight_scale.clone()
    layer.to(device, torch.bfloat16)
    assert (layer.bias.dtype, layer.weight.device) == (torch.bfloat16, device)
    torch.testing.assert_close(layer.weight_scale.cpu(), scale, rtol=0, atol=0)


def test_it_holds_the_packed_weight_once():
    layer = SparseLinear.from_linear(pruned_linear(256, 64, bias=False))
    assert sum(each.nbytes for each in layer.buffers()) == 64 * 256 * 0.625 + 64 * 4
    assert layer.weight.packed is layer.packed


@pytest.mark.interpreter
def test_a_call_is_two_launches():
    layer = static_layer()
    with count_traffic() as traffic:
        layer(torch.randn(1, 134))
    assert traffic.kernels == ["quantize_kernel", "sparse_portable"]


@pytest.mark.compiles
def test_an_unaligned_input_is_quantised_straight_into_the_rows_that_tma_needs():
    with capture(90) as launches:
        SparseLinear(134, 48, device="meta")(torch.empty(20, 134, device="meta"))
    assert launches[1].arguments["x"].base is launches[0].arguments["quantized"]


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("on_meta", [False, True])
def test_a_state_dict_round_trips(device, through, on_meta):
    model = torch.nn.Sequential(static_layer(), SparseLinear.from_linear(pruned_linear(35, 8, bias=False))).to(device)
    with torch.device("meta" if on_meta else device):
        fresh = torch.nn.Sequential(SparseLinear(134, 35), SparseLinear(35, 8, bias=False))
    assert fresh[1].state_dict().keys() == model[1].state_dict().keys()
    fresh.load_state_dict(through(model.state_dict()), assign=on_meta)
    x = torch.randn(3, 134, device=device)
    assert torch.equal(fresh.to(device)(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_a_pickle_does_not_hold_the_kernels_layout():
    layer, x = static_layer(), torch.randn(3, 134)
    torch.save([layer, layer.weight], file := io.BytesIO())
    assert layer.packed.numpy().tobytes() not in file.getvalue()
    loaded, weight = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), layer(x))
    assert torch.equal(weight.to_dense(), fixture_parts()[0])


def test_a_state_may_be_made_of_views():
    state = {name: torch.stack([each, each], -1)[..., 0] for name, each in static_layer().state_dict().items()}
    layer = SparseLinear(134, 35)
    layer.load_state_dict(state)
    assert torch.equal(layer.weight.to_dense(), fixture_parts()[0])


def test_the_saved_format_is_the_documented_one():
    saved = pytest.importorskip("safetensors.torch").load_file(FIXTURE)
    torch.testing.assert_close(dict(static_layer().state_dict()), saved, rtol=0, atol=0)
    names = "bias", "bitmask", "input_scale", "input_zero_point", "values", "weight_scale"
    stream = b"".join(saved[name].view(torch.uint8).numpy().tobytes() for name in names)
    assert saved["header"].tolist() == [1, 35, 134, zlib.crc32(stream)]


def test_loading_writes_in_place():
    layer = SparseLinear(100, 40)
    addresses = [each.data_ptr() for each in (*layer.buffers(), layer.bias)]
    layer.load_state_dict(SparseLinear.from_linear(pruned_linear()).state_dict())
    assert [each.data_ptr() for each in (*layer.buffers(), layer.bias)] == addresses


def test_a_file_from_the_first_release_still_loads(device):
    layer = SparseLinear(134, 35, device=device, dtype=torch.bfloat16)
    layer.load_state_dict(pytest.importorskip("safetensors.torch").load_file(FIXTURE))
    loaded = layer.weight.to_dense(), layer.weight_scale, layer.bias.data, layer.input_scale, layer.input_zero_point
    torch.testing.assert_close(tuple(each.cpu() for each in loaded), fixture_parts(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["header"][:1].fill_(2), "format version 2, which is newer"),
        (lambda state: state["header"][:1].fill_(0), "damaged: its header"),
        (lambda state: state["header"][1:2].fill_(36), r"= \[36, 134\], but this layer has \[35, 134\]"),
        (lambda state: state["values"][20, 3:4].add_(1), "damaged.*checksum"),
        (lambda state: state["weight_scale"][:1].mul_(2), "damaged.*checksum"),
        (lambda state: state.update(bitmask=state["bitmask"][:-1]), "damaged.*checksum"),
        (lambda state: state.pop("input_zero_point"), "damaged.*checksum"),
        (lambda state: state.pop("values"), "damaged: it has no values"),
        (lambda state: state.clear(), "Missing key"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_and_changes_nothing(damage, message):
    state, layer = static_layer().state_dict(), SparseLinear(134, 35)
    before = copy.deepcopy(layer.state_dict())
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_mismatched_layers_and_inputs_are_refused():
    layer = static_layer()
    with pytest.raises(RuntimeError, match="saved with bias=True, but this layer has bias=False"):
        SparseLinear(134, 35, bias=False).load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        layer.load_state_dict(torch.nn.Linear(134, 35).state_dict())
    with pytest.raises(RuntimeError, match="assign=True"):
        SparseLinear(134, 35, device="meta").load_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match=r"input must have shape \[\.\.\., 134\] .* got \[2, 35\].*transpose"):
        layer(torch.zeros(2, 35))
    with pytest.raises(ValueError, match="weight is on cpu but input is on meta"):
        layer(torch.zeros(2, 134, device="meta"))
    with pytest.raises(ValueError, match="input_scale must be positive"):
        SparseLinear.from_quantized(layer.weight, layer.weight_scale, input_scale=torch.zeros(1))
    with pytest.raises(ValueError, match="input_zero_point needs an input_scale"):
        SparseLinear.from_quantized(layer.weight, layer.weight_scale, input_zero_point=layer.input_zero_point)
    layer.bias = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match=r"bias must have shape \[35\]"):
        layer(torch.zeros(2, 134))
