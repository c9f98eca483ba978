"""Rows such as a GPU would give. Their figures are invented."""

from perf.cases import Case

DECODE = Case("sparse_quant_matmul", "decode", id, facts={"M": 1, "N": 28672, "K": 4096}, sweep="sparse")


def made_up(case=DECODE, **changes):
    """By default it meets each of its three targets."""
    row = {"op": case.op, "case": case.name, "interface": case.interface, "call": case.op, "eager": case.eager}
    row |= {"sweep": case.sweep, "facts": dict(case.facts), "card": "Made-up GPU", "ranks": 1, "gpus": 1, "tiny": False}
    row |= {"ours_us": 20.0, "spread_us": 0.5, "peak_bytes": 3 << 19, "bytes_moved": 1, "parts_us": {}}
    row |= {"of_copy_bandwidth": 0.9, "of_bf16_matmul_rate": 0.01, "torch": "2.11", "triton": "3.6", "cuda": "13.0"}
    row |= {"peers_us": {"cuSPARSELt + scale": 25.0, "bf16": 60.0}, "peers_missing": {}} | changes
    times = row["peers_us"]
    peer = min(times, key=times.get, default=None)
    return row | {"peer": peer, "peer_us": times.get(peer), "speedup": peer and times[peer] / row["ours_us"]}
