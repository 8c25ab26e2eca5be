"""A few numbers that stand for a large tensor, and are the same in every process and memory layout."""

import functools

import numpy
import torch

_SAMPLED = 2048
# A prime, so that the sums do not line up with a matrix's columns.
_SUMS = 509
_ROWS_AT_ONCE = 4096


def sample(x: torch.Tensor) -> numpy.ndarray:
    """Elements at places that depend only on how many there are."""
    flat = _flat(x)
    if len(flat) > _SAMPLED:
        flat = flat[torch.from_numpy(_places(len(flat))).to(flat.device)]
    return flat.cpu().to(torch.float64, copy=True).numpy()


def sketch(x: torch.Tensor) -> tuple[numpy.ndarray, float]:
    """Sums with random signs, and the norm.

    The sums are a count sketch: the distance between two tensors' is about that between the tensors.
    """
    flat, sums, norm = _flat(x), numpy.zeros(_SUMS), 0.0
    for number, part in enumerate(flat.split(_SUMS * _ROWS_AT_ONCE)):
        wide = (part if part.is_cuda else part.cpu()).double()
        rows = torch.nn.functional.pad(wide, (0, -len(wide) % _SUMS)).view(-1, _SUMS)
        signs = torch.from_numpy(_signs(number)[: len(rows)]).to(rows.device)
        sums += (signs @ rows).cpu().numpy()
        norm = float(numpy.hypot(norm, torch.linalg.vector_norm(rows).item()))
    return sums, norm


def dot(x: torch.Tensor, y: torch.Tensor) -> tuple[float, float]:
    """The sum of their elements' products, and the norm of those products."""
    total, norm = 0.0, 0.0
    for left, right in zip(*(_flat(each).split(_SUMS * _ROWS_AT_ONCE) for each in (x, y)), strict=True):
        terms = left.float() * right.float()
        total, norm = total + terms.sum().item(), float(numpy.hypot(norm, terms.norm().item()))
    return total, norm


def _flat(x: torch.Tensor) -> torch.Tensor:
    x = x.detach()
    x = x if x.layout == torch.strided else x.to_dense()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1)


@functools.cache
def _signs(part: int) -> numpy.ndarray:
    return numpy.random.default_rng(part).choice([-1.0, 1.0], _ROWS_AT_ONCE)


@functools.cache
def _places(count: int) -> numpy.ndarray:
    return numpy.random.default_rng(count).integers(count, size=_SAMPLED)
