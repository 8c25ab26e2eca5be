"""Giving each operator its result: real where that is small and cheap, and fake otherwise."""

from collections.abc import Sequence
from typing import Any

import torch

from torchgauge._torch.fakes import Operator, tree_map_only
from torchgauge.estimates.capture.calls import Facts, facts_of, in_order, spec_of, tensors_in, without_values
from torchgauge.estimates.capture.reads import CannotCapture, Reads, answer_to_check, user_line
from torchgauge.estimates.capture.shapes import DEPENDS_ON_VALUES, Shapes
from torchgauge.estimates.capture.storages import Ledger, Note, Values
from torchgauge.operators.formulas import work_of
from torchgauge.records.oplog import Call, TensorSpec, specs_in

# Code reads masks, lengths and indices, and seldom floats, so it is the former that may be large.
_MOST_FLOATS, _MOST_INDICES, _MOST_REAL_BYTES, _MOST_FLOPS = 2**14, 2**22, 2**28, 1e7
_MASK_MAKERS = frozenset(
    f"aten::{name}"
    for name in ("ones", "ones_like", "new_ones", "full", "full_like", "triu", "triu_", "tril", "tril_")
) | {"aten::masked_fill_"}
# Their indices route tokens to experts or pick candidates, and random scores give a plausible choice.
_CHOOSERS = frozenset(f"aten::{name}" for name in ("topk", "argmax", "argmin", "sort", "multinomial"))
_KEEP_GUESS = frozenset(f"aten::{name}" for name in ("all", "any", "stack", "_to_copy", "clone"))
_FLIP_GUESS = frozenset(("aten::logical_not", "aten::bitwise_not"))


class Evaluator:
    def __init__(self, ledger: Ledger, reads: Reads) -> None:
        self._ledger, self._reads, self._shapes = ledger, reads, Shapes(ledger.gpu)
        self._sampler = torch.Generator().manual_seed(0)

    def run(
        self, operator: Operator, args: Any, kwargs: Any, specs: Any, notes: list[Note], on_gpu: bool
    ) -> tuple[Any, bool]:
        """The operator's result, and whether the host had to see values to get it."""
        facts = facts_of(operator)
        values = max((note.values for note in notes), default=Values.EXACT)
        if facts.shapes_only:
            values = Values.EXACT
        if facts.tag == "view":
            return self._view(operator, args, kwargs, on_gpu), False
        shapes = self._shapes.of(operator, args, kwargs, specs)
        if shapes is DEPENDS_ON_VALUES:
            return self._by_values(operator, args, kwargs, values, on_gpu), True
        ordered = in_order(facts, args, kwargs)
        targets = [tensor for at in facts.mutated for tensor in tensors_in(ordered[at])]
        if values is not Values.ABSENT and self._affordable(facts, specs, shapes, targets, values):
            try:
                return self._really(operator, args, kwargs, targets, values, on_gpu), False
            except RuntimeError:
                pass  # The shapes are right, so this is a kernel or a dtype that only CUDA has.
        if facts.name in _CHOOSERS and not targets and args[0].numel() <= _MOST_INDICES:
            return self._choose(operator, args, kwargs, on_gpu), False
        if facts.name == "aten::_amp_foreach_non_finite_check_and_unscale_":
            targets = targets[:-1]  # The gradients are taken to be finite, so the flag stays as it is.
        for target in targets:
            self._ledger.note(target).values = Values.ABSENT
        result = self._fake(facts, ordered, shapes, on_gpu)
        if facts.name in _KEEP_GUESS or facts.name in _FLIP_GUESS:
            self._ledger.note(result).guess = notes[0].guess != (facts.name in _FLIP_GUESS)
        return result, False

    def _view(self, operator: Operator, args: Any, kwargs: Any, on_gpu: bool) -> Any:
        if facts_of(operator).name in ("aten::resize_", "aten::resize_as_"):
            wanted = args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
            spec = TensorSpec(tuple(wanted), spec_of(args[0]).dtype)
            if spec.nbytes > args[0].untyped_storage().nbytes():
                return args[0].set_(self._ledger.fake(spec, on_gpu))
        return operator(*args, **kwargs)

    def _affordable(
        self, facts: Facts, specs: Any, shapes: Any, targets: list[torch.Tensor], values: Values
    ) -> bool:
        if not all(self._ledger.note(target).writable for target in targets):
            return False
        outputs = specs_in(shapes) + [spec_of(target) for target in targets]
        mask = facts.name in _MASK_MAKERS or (facts.name == "aten::zeros_like" and specs[0].dtype == "bool")
        for spec in outputs:
            floats = ("float" in spec.dtype or "complex" in spec.dtype) and not mask
            room = self._ledger.real_bytes < _MOST_REAL_BYTES
            if spec.numel > (_MOST_INDICES if room and not floats else _MOST_FLOATS):
                return False
        work = work_of(Call(facts.name, specs, tuple(outputs)))
        if work is None:
            return facts.name.startswith("aten::") or not outputs
        return work.matrix_flops <= (_MOST_FLOPS if values is Values.EXACT else 0)

    def _really(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        targets: list[torch.Tensor],
        values: Values,
        on_gpu: bool,
    ) -> Any:
        result = operator(*args, **kwargs)
        made = tensors_in(result) + targets
        # A single draw, as for layer drop, is a fair sample of the step; an array of them is data.
        if facts_of(operator).random and any(each.is_floating_point() and each.numel() > 1 for each in made):
            values = Values.SAMPLED
        for tensor in made:
            note = self._ledger.enter(tensor, values, on_gpu)
            note.values, note.nbytes = max(note.values, values), tensor.untyped_storage().nbytes()
        return result

    def _choose(self, operator: Operator, args: Any, kwargs: Any, on_gpu: bool) -> Any:
        scores = torch.rand(args[0].shape, generator=self._sampler).to(args[0].dtype)
        return self._really(operator, (scores, *args[1:]), kwargs, [], Values.SAMPLED, on_gpu)

    def _fake(self, facts: Facts, ordered: Sequence[Any], shapes: Any, on_gpu: bool) -> Any:
        def build(shape: Any) -> Any:
            if isinstance(shape, TensorSpec):
                return self._ledger.fake(shape, on_gpu)
            return list(map(build, shape)) if isinstance(shape, tuple) else shape

        results = []
        for at, shape in zip(facts.returned, shapes if len(facts.returned) > 1 else (shapes,), strict=False):
            result = build(shape) if at is None else ordered[at]
            if at is not None and isinstance(shape, TensorSpec) and result.shape != shape.shape:
                result.set_(build(shape))  # an `out=` argument of another size
            results.append(result)
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _by_values(self, operator: Operator, args: Any, kwargs: Any, values: Values, on_gpu: bool) -> Any:
        """Operators that return a Python number, or a tensor whose size depends on values."""
        facts = facts_of(operator)
        if facts.name == "aten::index":
            return self._masked(operator, args[0], args[1], on_gpu)
        if facts.name in ("aten::_local_scalar_dense", "aten::equal", "aten::allclose"):
            number = facts.name == "aten::_local_scalar_dense" and args[0].dtype != torch.bool
            if values is not Values.EXACT:
                if not number and (answer := answer_to_check()) is not None:
                    return answer
                self._reads.add(
                    "number" if number and args[0].is_floating_point() else "branch", values is Values.ABSENT
                )
            if values is not Values.ABSENT:
                return operator(*args, **kwargs)
            return (1.0 if args[0].is_floating_point() else 0) if number else self._ledger.note(args[0]).guess
        if facts.name == "aten::masked_select" and values is Values.ABSENT:
            repeats = max(args[0].numel() // max(args[1].numel(), 1), 1)
            return self._ledger.fake(
                TensorSpec((self._count(args[1]) * repeats,), spec_of(args[0]).dtype), on_gpu
            )
        if facts.name == "aten::nonzero" and values is Values.ABSENT:
            return self._ledger.fake(TensorSpec((self._count(args[0]), args[0].dim()), "int64"), on_gpu)
        if facts.name == "aten::_pack_padded_sequence" and values is Values.ABSENT:
            return self._packed(args[0], args[1], on_gpu)
        if facts.name == "torchvision::nms" and values is Values.ABSENT:
            return self._ledger.fake(TensorSpec((self._count(args[1]),), "int64"), on_gpu)
        absent = values is Values.ABSENT
        if absent and all(each.numel() <= _MOST_INDICES for each in tensors_in(args)):
            args, values = tree_map_only(torch.Tensor, self._stand_in, args), Values.SAMPLED
        if values is Values.ABSENT:
            place, text = user_line()
            raise CannotCapture(
                f"the size of what {facts.name} returns at {place} (`{text}`) depends on "
                "activations, which an "
                "estimate does not compute; measure this step with `bench`, or use a fixed size there"
            )
        if values is Values.SAMPLED:
            self._reads.add("shape", absent)
        return self._really(operator, args, kwargs, [], values, on_gpu)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._ledger.note(tensor).values is not Values.ABSENT:
            return tensor
        if tensor.is_floating_point():
            return torch.rand(tensor.shape, generator=self._sampler).to(tensor.dtype)
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def _count(self, mask: torch.Tensor) -> int:
        values = self._ledger.note(mask).values
        if values is not Values.EXACT:
            self._reads.add("shape", values is Values.ABSENT)
        return mask.numel() if values is Values.ABSENT else int(mask.count_nonzero())

    def _masked(self, operator: Operator, table: torch.Tensor, indices: Any, on_gpu: bool) -> Any:
        """Indexing with boolean masks, each of which stands for as many indices as it has true entries."""
        values = max(self._ledger.note(tensor).values for tensor in tensors_in([table, indices]))
        plain: list[Any] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                plain += [torch.empty(self._count(index), dtype=torch.int64)] * index.dim()
            else:
                plain.append(index)
        if values is not Values.ABSENT:
            return self._really(operator, (table, indices), {}, [], values, on_gpu)
        shape = self._shapes.of(operator, (table, plain), {}, without_values((table, plain)))
        return self._ledger.fake(shape, on_gpu)

    def _packed(self, padded: torch.Tensor, lengths: torch.Tensor, on_gpu: bool) -> Any:
        if self._ledger.note(lengths).values is Values.ABSENT:
            raise CannotCapture(f"the lengths packed at {user_line()[0]} depend on activations")
        sizes = (lengths[None] > torch.arange(int(lengths.max()))[:, None]).sum(1)
        self._ledger.enter(sizes, Values.EXACT, False).on_gpu = False
        rows = TensorSpec((int(lengths.sum()), *padded.shape[2:]), spec_of(padded).dtype)
        return self._ledger.fake(rows, on_gpu), sizes
