import pytest
import torch

from torchgauge.ragged import Ragged, planning
from torchgauge.ragged.arguments import leaves


@pytest.fixture(scope="module", autouse=True)
def one_thread_in_double():
    """Double precision lets the comparisons be tight, and threads only slow such small tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _matches_loop(model, *batches, parameters=(), pack=Ragged, grad=True, tolerance=1e-9):
    """Assert the one rule, for every output of the model, with the gradients of inputs and parameters."""
    batches = [
        [x.detach().requires_grad_(grad and x.is_floating_point()) for x in items] for items in batches
    ]
    if isinstance(model, torch.nn.Module):
        parameters = list(model.parameters())
    looped = [list(leaves(model(*(x[None].clone() for x in items)))) for items in zip(*batches, strict=True)]
    expected = [[out[0] for out in column] for column in zip(*looped, strict=True) if column[0] is not None]
    actual = [list(out.unbind()) for out in leaves(model(*map(pack, batches))) if out is not None]
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(actual, expected, **close)

    pairs = [pair for pair in zip(leaves(actual), leaves(expected), strict=True) if pair[1].requires_grad]
    sources = [x for x in (*leaves(batches), *parameters) if x.requires_grad]
    if grad and pairs:
        seeds = [torch.randn_like(out) for _, out in pairs]
        got, wanted = (
            torch.autograd.grad(outs, sources, seeds, materialize_grads=True)
            for outs in zip(*pairs, strict=True)
        )
        torch.testing.assert_close(got, wanted, **close)


@pytest.fixture(scope="session")
def matches_loop():
    return _matches_loop


@pytest.fixture(scope="module", params=["by cost", "fewest buckets"])
def any_plan(request):
    """Run a test under the usual plans, and with as much padding as the memory limit allows."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "fewest buckets":
            patch.setattr(planning, "_CALL_S", 1e3)
        yield
