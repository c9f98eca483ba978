"""torch_npu's signatures over the native operators: `from triton_ascend_port import npu as torch_npu`."""

from .attention import (
    _npu_fused_infer_attention_score_get_max_workspace,
    _npu_fused_infer_attention_score_v2_get_max_workspace,
    npu_attention_update,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from .attention_cache import npu_scatter_pa_kv_cache
from .collectives import (
    hifloat8,
    npu_all_gather_base_mm,
    npu_mm_all_reduce_add_rms_norm,
    npu_mm_all_reduce_add_rms_norm_,
    npu_mm_all_reduce_base,
    npu_mm_reduce_scatter_base,
)
from .quantization import npu_convert_weight_to_int4pack, npu_dynamic_quant, npu_trans_quant_param
from .tokens import (
    _afd,
    attention_worker_scheduler_,
    close_window,
    ffn_worker_scheduler_,
    npu_attention_to_ffn,
    npu_attention_worker_combine,
    npu_ffn_to_attention,
    npu_ffn_worker_batching,
    open_window,
)

__all__ = [
    "_afd",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "attention_worker_scheduler_",
    "close_window",
    "ffn_worker_scheduler_",
    "hifloat8",
    "npu_all_gather_base_mm",
    "npu_attention_to_ffn",
    "npu_attention_update",
    "npu_attention_worker_combine",
    "npu_convert_weight_to_int4pack",
    "npu_dynamic_quant",
    "npu_ffn_to_attention",
    "npu_ffn_worker_batching",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_mm_all_reduce_add_rms_norm",
    "npu_mm_all_reduce_add_rms_norm_",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
    "npu_scatter_pa_kv_cache",
    "npu_trans_quant_param",
    "open_window",
]
