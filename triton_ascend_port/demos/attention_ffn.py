"""transformers' DeepSeek-V3 mixture-of-experts block, with its router and its experts on different ranks.

    torchrun --nproc-per-node 4 -m triton_ascend_port.demos.attention_ffn

The first half of the ranks route tokens through a few random blocks, in two overlapped micro-batches, and compare
each block's output with transformers' own in fp32. The other half run the experts. Without torchrun it starts four
ranks itself.
"""

import argparse
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

from triton_ascend_port import TokenExchange, check, grouped_matmul

from .checkpoints import require_transformers
from .experts import cut_into_experts
from .ranks import add_cpu_argument, joined, torchrun, under_torchrun

HIDDEN, INNER, EXPERTS, TOP_K, SHARED = 128, 64, 8, 2, 2
LAYERS, MICRO_BATCHES, TOKENS = 3, 2, 6

# Of the norm of the output. Four roundings to bf16 lose about 0.5%, and int8 rows and weights about 1.5%.
TOLERANCE = {False: 0.01, True: 0.03}


def random_blocks(device: torch.device) -> list[torch.nn.Module]:
    """The same on every rank: fp32, with weights that bf16 holds exactly."""
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3MoE

    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        n_shared_experts=SHARED,
        n_group=2,
        topk_group=2,
        experts_implementation="eager",
    )
    random = torch.Generator().manual_seed(0)
    blocks = torch.nn.ModuleList(DeepseekV3MoE(config) for _ in range(LAYERS))
    for weight in blocks.parameters():
        weight.copy_((torch.randn(weight.shape, generator=random) / weight.shape[-1] ** 0.5).bfloat16())
    return list(blocks.to(device))


def run_block(block: torch.nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """transformers' output, and the expert ids and weights that its router chose."""
    routing: list[torch.Tensor] = []
    with block.get_submodule("experts").register_forward_pre_hook(lambda _, args: routing.extend(args[1:])):
        return block(x.float()[None])[0], *routing


def attend(exchange: TokenExchange, blocks: list[torch.nn.Module]) -> float:
    """The worst relative error. While the experts work on one micro-batch, this rank works on the other."""
    random = torch.Generator().manual_seed(dist.get_rank())
    states = list(torch.randn(MICRO_BATCHES, TOKENS, HIDDEN, generator=random).to(exchange.device))
    in_flight: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    errors = []
    for layer in range(LAYERS + 1):
        for nth in range(MICRO_BATCHES):
            if layer > 0:
                want, weights = in_flight.pop(nth)
                y = exchange.combine(weights, micro_batch=nth)
                errors.append((y - want).norm() / want.norm())
                states[nth] = states[nth] + y
            if layer < LAYERS:
                x = F.rms_norm(states[nth], [HIDDEN]).bfloat16()  # where attention would be
                want, expert_ids, weights = run_block(blocks[layer], x)
                exchange.dispatch(x, expert_ids, layer=layer, micro_batch=nth)
                in_flight[nth] = want, weights
    return float(torch.stack(errors).max())


def expert_weights(block: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """`[experts, 2 * INNER, HIDDEN]` and `[experts, HIDDEN, INNER]`. The wide shared MLP is a sum of narrow experts."""
    gate, up, down = (block.get_parameter(f"shared_experts.{name}_proj.weight") for name in ("gate", "up", "down"))
    shared_gate_up, shared_down = cut_into_experts(gate, up, down, SHARED)
    return (
        torch.cat([block.get_parameter("experts.gate_up_proj"), shared_gate_up]),
        torch.cat([block.get_parameter("experts.down_proj"), shared_down]),
    )


def serve(exchange: TokenExchange, blocks: list[torch.nn.Module], int8: bool) -> None:
    """Answer until the attention ranks close. The host never learns which layer a batch is of, or how many rows."""
    stacks = zip(*map(expert_weights, blocks), strict=True)
    gate_up, down = (torch.stack(stack)[:, exchange.local_experts].bfloat16() for stack in stacks)
    w_scale = None
    if int8:
        w_scale = gate_up.float().abs().amax(-1) / 127
        gate_up = (gate_up / w_scale[..., None]).round().to(torch.int8)
    while exchange.wait_for_work():
        batch = exchange.receive()
        x = grouped_matmul(batch.rows, gate_up, batch.offsets, batch.scales, w_scale, layer=batch.layer)
        gate, up = x.chunk(2, 1)
        exchange.reply(grouped_matmul(F.silu(gate) * up, down, batch.offsets, layer=batch.layer), batch)


def run(device: torch.device) -> bool:
    blocks, ranks, passed = random_blocks(device), range(dist.get_world_size()), True
    for int8 in False, True:
        with TokenExchange(
            dist.group.WORLD,
            ranks[: len(ranks) // 2],
            ranks[len(ranks) // 2 :],
            hidden=HIDDEN,
            capacity=TOKENS,
            experts=EXPERTS,
            top_k=TOP_K,
            shared_experts=SHARED,
            micro_batches=MICRO_BATCHES,
            int8=int8,
            device=device,
        ) as exchange:
            if exchange.worker is None:
                serve(exchange, blocks, int8)
                continue
            error = attend(exchange, blocks)
            check()
            passed &= (close := error < TOLERANCE[int8])
            line = f"{'int8' if int8 else 'bf16'} on {device}, attention rank {dist.get_rank()}: {error:.2%}"
            print(f"{line} from transformers  {'ok' if close else 'MISMATCH'}\n", end="", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_cpu_argument(parser)
    args = parser.parse_args()
    require_transformers()
    if not under_torchrun():
        return torchrun(4, "triton_ascend_port.demos.attention_ffn", *sys.argv[1:])
    with joined(cpu=args.cpu) as device, torch.no_grad():
        if dist.get_world_size() < 2:
            parser.error("attention and the experts need a rank each: pass --nproc-per-node 2 or more")
        return int(not run(device))


if __name__ == "__main__":
    sys.exit(main())
