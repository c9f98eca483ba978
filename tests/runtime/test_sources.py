import importlib
import inspect
import pkgutil

import triton

import triton_ascend_port


def test_every_jit_function_has_the_source_that_inspect_finds():
    names = [found.name for found in pkgutil.walk_packages(triton_ascend_port.__path__, "triton_ascend_port.")]
    values = [value for name in names if "demos" not in name for value in vars(importlib.import_module(name)).values()]
    functions = {value.fn: value for value in values if isinstance(value, triton.runtime.jit.JITCallable)}
    assert len(functions) > 200
    for function, jitted in functions.items():
        assert jitted.raw_src == inspect.getsourcelines(function)[0], function
