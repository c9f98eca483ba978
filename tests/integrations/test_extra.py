import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from triton_ascend_port.integrations import transformers as hf


@pytest.mark.parametrize("call", [hf.register, lambda: hf.load_sparse_model("folder")], ids=["register", "load"])
def test_a_missing_extra_gives_the_command_that_installs_it(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError) as raised:
        call()
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    command = shlex.split(str(raised.value).partition("run: ")[2])
    assert command == ["pip", "install", *project["optional-dependencies"]["transformers"]]
