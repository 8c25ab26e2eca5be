"""Rewrite one damaged JSON value as valid JSON.

Kineto builds its output with string formatting, so whatever a name or an argument holds lands in
the file as it is. This parser takes the likeliest reading. Valid JSON keeps its meaning, and
numbers keep their digits.
"""

import json
import re
from collections import Counter

from torchgauge.traces import limits

_EVENT_KEY = rb'"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:'
BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*(?=\{\s*" + _EVENT_KEY + rb")")
LOOKAHEAD_BYTES = 1 << 16
"""How far past a damaged string its end is sought."""

_SPACE = re.compile(rb"\s*")
_BODY = rb'[^"\\]*+(?:\\.[^"\\]*+)*+'
_KEY = rb'(?:"' + _BODY + rb'"|\w[\w ]{0,60}"|ph|cat|pid|tid|ts|dur|args)\s*:'
_CLOSED = rb"(?=\s*(?:[,}\]{]|\Z))"
_STRING = re.compile(rb'"(' + _BODY + rb')"', re.DOTALL)
_LOOSE_KEY = re.compile(rb"""["']?([^"':,{}\[\]\n]{1,200}?)["']?\s*:""")
_ENDS_MEMBER = re.compile(rb"\s*(?:,[\s,]*" + _KEY + rb"|(?:,\s*)?\}" + _CLOSED + rb")|\s+" + _KEY)
_ENDS_ITEM = re.compile(rb'\s*(?:,\s*(?:["\[{\d-]|true|false|null)|(?:,\s*)?\]' + _CLOSED + rb")")
_ENDS_FIELD = re.compile(rb"\s*,\s*" + _EVENT_KEY)
_ENDS_PATH = re.compile(rb',\s*"[^"\\]*"\s*:|[ \t\r]*\n\s*[}\]]')
_NEXT_EVENT = re.compile(BETWEEN_EVENTS.pattern + rb'|\{\s*"ph"\s*:')
_PAST_A_STRING = re.compile(_NEXT_EVENT.pattern + rb'|"(?:ts|dur)"\s*:\s*\d')
_QUOTE = re.compile(rb'(?<!\\)(\\*+)"')
_LITERAL = rb"-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?|true|false|null"
_SCALAR = re.compile(rb"(?:" + _LITERAL + rb')(?=\s*[,}\]]|\s+")')
_BARE_MEMBER_END = re.compile(rb',\s*"[^"\n]*"\s*:|(?:,\s*)?\}' + _CLOSED + rb"|(?:,[ \t\r]*)?\n")
_BARE_ITEM_END = re.compile(rb"[,\]}\n]")
_PLAIN = rb'"[ !#-\[\]-~]*+"'
# Sound members, taken in one match: most of a damaged event is undamaged.
_SOUND_MEMBERS = re.compile(
    rb"(?:%s\s*:\s*(?:%s|%s)\s*,\s*(?=%s\s*:))++" % (_PLAIN, _PLAIN, _LITERAL, _PLAIN)
)
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CONTROL = re.compile(r"[\x00-\x1f]")


class Incomplete(Exception):
    """The text ends inside the value."""


class Unmendable(Exception):
    """No reading of the text is likely enough to trust."""


class TooDeep(Exception):
    """The value nests beyond the limit."""


def mend(text: bytes, start: int = 0) -> tuple[bytes, int, Counter[str]]:
    """Return the object at `start` as valid JSON, the offset after it, and the repairs by kind."""
    mender = _Mender(text, start)
    return mender.object(1), mender.at, mender.repairs


class _Mender:
    def __init__(self, text: bytes, at: int) -> None:
        self.text = text
        self.at = at
        self.repairs: Counter[str] = Counter()

    def peek(self) -> bytes:
        """Skip white space and return the next byte."""
        space = _SPACE.match(self.text, self.at)
        assert space is not None
        self.at = space.end()
        if self.at >= len(self.text):
            raise Incomplete
        return self.text[self.at : self.at + 1]

    def more(self, closer: bytes, first: bool) -> bool:
        """Pass the commas before the next element, or the closing bracket."""
        commas = 0
        while (byte := self.peek()) == b",":
            commas += 1
            self.at += 1
        if byte == closer:
            self.at += 1
            if commas:
                self.repairs["stray comma"] += 1
            return False
        if byte in b"]}" or (byte == b"{" and closer == b"}"):
            self.repairs["missing bracket"] += 1
            return False
        if commas != (0 if first else 1):
            self.repairs["stray comma" if commas else "missing comma"] += 1
        return True

    def object(self, depth: int) -> bytes:
        self.at += 1
        members: list[bytes] = []
        while self.more(b"}", not members):
            sound = _SOUND_MEMBERS.match(self.text, self.at)
            if sound:
                self.at = sound.end()
            member = self.key() + b":" + self.value(depth, _ENDS_MEMBER)
            members.append(sound[0] + member if sound else member)
        return b"{" + b",".join(members) + b"}"

    def array(self, depth: int) -> bytes:
        self.at += 1
        items: list[bytes] = []
        while self.more(b"]", not items):
            items.append(self.value(depth, _ENDS_ITEM))
        return b"[" + b",".join(items) + b"]"

    def key(self) -> bytes:
        start = self.at
        if quoted := _STRING.match(self.text, start):
            self.at = quoted.end()
            if self.peek() == b":":
                self.at += 1
                return self.quote(quoted[1])
        if loose := _LOOSE_KEY.match(self.text, start):
            self.repairs["missing quote"] += 1
            self.at = loose.end()
            return self.quote(loose[1])
        raise Unmendable if _NEXT_EVENT.search(self.text, start) or quoted else Incomplete

    def value(self, depth: int, ends: re.Pattern[bytes]) -> bytes:
        byte = self.peek()
        if byte in b"{[":
            if depth >= limits.JSON_DEPTH:
                raise TooDeep
            return self.object(depth + 1) if byte == b"{" else self.array(depth + 1)
        if byte == b'"':
            return self.string(ends)
        if scalar := _SCALAR.match(self.text, self.at):
            self.at = scalar.end()
            return scalar[0]
        if byte in b",}]":
            self.repairs["missing value"] += 1
            return b"null"
        return self.bare(_BARE_MEMBER_END if ends is _ENDS_MEMBER else _BARE_ITEM_END)

    def bare(self, ends: re.Pattern[bytes]) -> bytes:
        end = ends.search(self.text, self.at)
        if end is None:
            raise Incomplete
        body = self.text[self.at : end.start()].strip()
        if _NEXT_EVENT.search(body):
            raise Unmendable
        self.at = end.start()
        self.repairs["unquoted value"] += 1
        return self.quote(body.removesuffix(b'"'), loose=True)

    def string(self, ends: re.Pattern[bytes]) -> bytes:
        whole = _STRING.match(self.text, self.at)
        if whole is None:
            raise Incomplete
        if ends.match(self.text, whole.end()):
            self.at = whole.end()
            return self.quote(whole[1])
        start = self.at + 1
        end = self.closing_quote(start, whole.end(), ends)
        self.at = end + 1
        body = self.text[start:end]
        if self.at != whole.end():
            self.repairs["unescaped quote" if b'"' in body else "unescaped backslash"] += 1
        return self.quote(body, loose=True)

    def closing_quote(self, start: int, first: int, ends: re.Pattern[bytes]) -> int:
        """Choose the quote that ends a string with quotes inside it.

        Inner quotes tend to come in pairs, and a real end tends to precede a key of an event.
        """
        stop = min(first + LOOKAHEAD_BYTES, len(self.text))
        following = _PAST_A_STRING.search(self.text, start, stop)
        best, best_score, inner = -1, -1, 0
        for quote in _QUOTE.finditer(self.text, start, following.start() if following else stop):
            escaped = len(quote[1]) % 2 == 1
            if (_ENDS_PATH if escaped else ends).match(self.text, quote.end()):
                score = 2 * (inner % 2 == 0) + bool(_ENDS_FIELD.match(self.text, quote.end()))
                if score > best_score and best_score < 2:
                    best, best_score = quote.end() - 1, score
            inner += not escaped
        if best < 0:
            raise Incomplete if not following and stop == len(self.text) else Unmendable
        return best

    def quote(self, body: bytes, loose: bool = False) -> bytes:
        """Make a JSON string of the bytes between two quotes."""
        try:
            text = body.decode()
        except UnicodeDecodeError:
            self.repairs["invalid UTF-8"] += 1
            text = body.decode(errors="replace")
        if _CONTROL.search(text):
            self.repairs["control character"] += 1
        if "\\" in _ESCAPE.sub("", text):
            # One bad escape shows that nothing was escaped: \n in torch\nn\utils is no newline.
            if not loose:
                self.repairs["unescaped backslash"] += 1
        elif "\\" in text:
            text = _unescape(text)
            if any("\ud800" <= character <= "\udfff" for character in text):
                self.repairs["invalid UTF-8"] += 1
        return json.dumps(text, ensure_ascii=False).encode(errors="replace")


def _unescape(text: str) -> str:
    escaped = re.sub(r'(\\.)|"', lambda found: found[1] or r"\"", text)
    return str(json.loads(f'"{escaped}"', strict=False))
