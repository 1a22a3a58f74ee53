"""A whole model under TorchScript and the default compiler."""

import torch
from models import MsdNetwork


def test_a_scripted_model_is_saved_and_reloaded(device, tmp_path):
    model = MsdNetwork(2, 3, 4).to(device)
    torch.jit.script(model).save(tmp_path / "model.pt")
    x = torch.randn(2, 2, 6, 7, device=device)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.pt")(x), model(x))


def test_inductor_trains_over_twelve_batch_sizes(device):
    model = MsdNetwork(1, 2, 3).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in range(2, 14):
        x = torch.randn(batch, 1, 6, 7, device=device)
        got, expected = (torch.autograd.grad(m(x).square().mean(), list(model.parameters())) for m in (compiled, model))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
