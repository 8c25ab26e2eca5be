"""Following a `generate()` of transformers token by token, and a long one by a few of its tokens.

Token t of a generation is the third token of one whose prompt is longer by t - 3. (The second would do, but
a sliding window then still holds the whole prompt.) So a long generation is stopped after two tokens and run
again from longer prompts, with only that token logged. The samples are weighted so that they sum to the
whole, and the last of them holds the full cache.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy
import torch
from torch.nn.modules.module import register_module_module_registration_hook

from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.position import Position
from torchgauge.estimates.capture.storages import Ledger, Values

_SAMPLES, _LONGEST_IN_FULL = 4, 8
# With these, each token leaves something behind, or a call of the model is not one token.
_IN_FULL = (
    "output_scores", "output_logits", "output_attentions", "output_hidden_states", "streamer",
    "inputs_embeds", "decoder_inputs_embeds", "position_ids", "custom_generate", "guidance_scale",
)  # fmt: skip
_SPECULATIVE = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


@dataclass
class _Run:
    """One call of the real `generate`.

    Attributes:
        samples: The tokens to log, each with how many it stands for. Empty if all are logged.
        sample: The one that it runs for.
        skipped: How many tokens were put into its prompt.
        start: The index of the first event of the running token.
    """

    may_sample: bool
    start: int
    tokens: int = 0
    samples: dict[int, float] = field(default_factory=dict)
    sample: int = 2
    skipped: int = 0
    made: int = 0


class Generations:
    """`lengths` has the number of tokens of each generation since it was last cleared."""

    def __init__(self, ledger: Ledger, operators: Operators) -> None:
        self.lengths: list[int] = []
        self._ledger, self._operators = ledger, operators
        self._stack, self._patched = contextlib.ExitStack(), False
        self._run: _Run | None = None
        self._position: Position | None = None
        self._sampling = True

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # transformers is seldom imported yet, but it is by the time that one of its models is built.
        with self._stack, register_module_module_registration_hook(self._patch):
            self._patch()
            yield

    def end_call(self) -> None:
        """A script's step can end inside a generation, which then runs on as it is."""
        if self._run:
            self._run.samples, self._run.made, self._run = {}, 0, None

    def _patch(self, *_: Any) -> None:
        library = sys.modules.get("transformers.generation.utils")
        if self._patched or not hasattr(library, "GenerationMixin"):
            return
        assert library is not None
        self._patched = True
        for owner, name, stand_in in (
            (library.GenerationMixin, "generate", self._generate),
            (library.StoppingCriteriaList, "__call__", self._end_token),
        ):
            self._stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), stand_in)))

    def _generate(self, generate: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run or self._operators.position is None:
            return generate(model, *args, **kwargs)
        options = dict(zip(list(inspect.signature(generate).parameters)[1:], args, strict=False)) | kwargs
        if any(_setting(model, options, name) is not None for name in _SPECULATIVE):
            return generate(model, *args, **kwargs)
        plain = all(_setting(model, options, name) is None for name in _IN_FULL)
        self._position = self._operators.position
        self._run = run = _Run(self._sampling and plain, len(self._operators.events))
        try:
            result = generate(model, *args, **kwargs)
            for token in list(run.samples)[1:]:
                del result
                run.sample, run.skipped, run.made = token, token - 3, 0
                result = generate(model, **_lengthened(model, options, run))
        except Exception:
            if not run.skipped:
                raise
            # The model takes no longer prompt. This shows as it warms up, so the log is still whole.
            self._sampling = False
        else:
            self.lengths += [run.tokens or run.made] * bool(run.made)
            return result
        finally:
            if self._run is run:
                self._run = None
                self._resume()
        return self._generate(generate, model, *args, **kwargs)

    def _end_token(
        self, judge: Callable[..., Any], criteria: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        done = judge(criteria, input_ids, *args, **kwargs)
        if (run := self._run) is None or criteria.max_length is None:
            return done
        run.made += 1
        if not run.tokens:
            run.tokens = criteria.max_length - input_ids.shape[-1] + 1
            run.samples = _samples(run.tokens) if run.may_sample and run.tokens > _LONGEST_IN_FULL else {}
        token, events = run.skipped + run.made, self._operators.events
        for event in events[run.start :]:
            event.token, event.weight = token, run.samples.get(token, 1.0)
        run.start, self._operators.position = len(events), None
        # Made-up tokens must not end a sequence, which is taken to reach its greatest length.
        stop = token >= (run.sample if run.samples else run.tokens)
        if (note := self._ledger.note(done)).writable:
            note.values = Values.EXACT
            done.fill_(stop)
        if not run.samples or token in (run.sample - 1, run.tokens):
            self._resume()
        return done

    def _resume(self) -> None:
        assert self._position is not None
        self._operators.position = self._position
        self._position.skip()


def _around(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return stand_in(original, *args, **kwargs)

    return method


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """An argument of `generate`, or what its configurations say. None if it is off."""
    configurations = options.get("generation_config"), model.generation_config
    values = [options.get(name), *(getattr(each, name, None) for each in configurations)]
    found = next((each for each in values if each is not None), None)
    return None if found is False else found


def _samples(tokens: int) -> dict[int, float]:
    """Tokens from the second to the last, weighted as if cost were linear between each two."""
    chosen = numpy.linspace(2, tokens, _SAMPLES).round()
    every = numpy.arange(2, tokens + 1)
    return {
        int(token): float(numpy.interp(every, chosen, chosen == token).sum()) for token in chosen.tolist()
    }


def _lengthened(model: Any, options: dict[str, Any], run: _Run) -> dict[str, Any]:
    """The arguments of the same generation, once `run.skipped` of its tokens have joined the prompt."""
    options = options | {"max_new_tokens": run.tokens - run.skipped}
    if least := _setting(model, options, "min_new_tokens"):
        options["min_new_tokens"] = max(least - run.skipped, 0)
    side = "decoder_" if model.config.is_encoder_decoder else ""
    name = "inputs" if not side and options.get("inputs") is not None else f"{side}input_ids"
    if options.get(name) is None:
        given = next(each for each in options.values() if isinstance(each, torch.Tensor))
        start = _setting(model, options, "decoder_start_token_id" if side else "bos_token_id")
        options[name] = torch.full((len(given), 1), start, device=given.device)
    prompt, padding = options[name], _setting(model, options, "pad_token_id")
    for key, value in list(options.items()):
        if isinstance(value, torch.Tensor) and key.startswith(side) and value.shape == prompt.shape:
            last = value.new_full((len(value), 1), int(padding == 0)) if key == name else value[:, -1:]
            options[key] = torch.cat([value, last.expand(-1, run.skipped)], 1)
    return options
