import os

import pytest
import torch

import tch_ops

LIBRARY = str(tch_ops._library.PATH)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert os.environ.get("TCH_OPS_REQUIRE_CUDA") != "1", "TCH_OPS_REQUIRE_CUDA=1, but there is no GPU"
        pytest.skip("no GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param
