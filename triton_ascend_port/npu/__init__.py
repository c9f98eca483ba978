"""torch_npu's signatures over the native operators: `from triton_ascend_port import npu as torch_npu`."""
