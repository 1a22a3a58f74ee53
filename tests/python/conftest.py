import os

import pytest
import torch

LIBRARY = os.environ.get("TCH_OPS_LIBRARY", "target/release/libtch_ops.so")
torch.ops.load_library(LIBRARY)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert os.environ.get("TCH_OPS_REQUIRE_CUDA") != "1", "TCH_OPS_REQUIRE_CUDA=1, but there is no GPU"
        pytest.skip("no GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param
