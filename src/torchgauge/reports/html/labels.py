"""Names cut to the room that a chart has, so that they still tell its rows apart."""

import re
from collections import Counter
from itertools import takewhile

from torchgauge.reports.cells import clip, printable

# A word with what follows it. `batch=64` is one word, so that a value keeps its axis.
_WORD = re.compile(r"[\W_]*(?:[^\W_]|[=-]|(?<=\d)\.(?=\d))+[\W_]*?(?=[^\W_]|$)|.+")
# What a report says of a variant's answer, which no label may lose.
_CAVEAT = re.compile(r" \((?:unconfirmed|mismatch|differs)\)$")
_MOST_WORDS = 200


def shortened(names: list[str], length: int) -> list[str]:
    """Each name in `length` characters. The words that most names share go first.

    Different names stay different. A closing caveat is kept, and does not count towards the length.
    """
    texts = list(map(printable, names))
    stems = [_CAVEAT.sub("", text) for text in texts]
    words = {stem: _WORD.findall(stem) for stem in stems}
    shared = Counter(word for each in words.values() for word in set(each))
    labels = {stem: _without_shared(each, shared, length) for stem, each in words.items()}
    for label, count in Counter(labels.values()).items():
        if count > 1:
            twins = [stem for stem in labels if labels[stem] == label]
            alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*twins, strict=False))
            start = max(len(list(alike)) - length // 4, 0)
            labels |= {stem: clip("…" * bool(start) + stem[start:], length) for stem in twins}
    counts = Counter(labels.values())
    for number, (stem, label) in enumerate(labels.items(), 1):
        if counts[label] > 1:
            labels[stem] = f"{clip(label, length - len(str(number)) - 2)} #{number}"
    return [labels[stem] + text[len(stem) :] for stem, text in zip(stems, texts, strict=True)]


def _without_shared(words: list[str], shared: Counter[str], length: int) -> str:
    text, kept = "".join(words), list(words)
    common = [at for at, word in enumerate(words) if shared[word] > 1]
    # The first word says what the thing is, so among equals it goes last.
    for at in sorted(common, key=lambda at: (-shared[words[at]], at == 0))[:_MOST_WORDS]:
        if len(text) <= length:
            break
        kept[at] = "…"
        if set(kept) != {"…"}:
            text = re.sub("…+", "…", "".join(kept))
    return clip(text, length)


def wrapped(label: str, width: int) -> list[str]:
    """Lines of at most `width` characters, broken after punctuation or a space where there is one."""
    lines = []
    while len(label) > width:
        breaks = [match.end() for match in re.finditer(r"[ _.,<…]|::", label[:width])]
        end = max((at for at in breaks if at > width // 2 or label[at - 1] == " "), default=width)
        lines.append(label[:end])
        label = label[end:]
    return [*lines, label]
