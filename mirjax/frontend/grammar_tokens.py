"""A tokenizer as llguidance sees it: the bytes that each token adds to the decoded text."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from mirjax.frontend.detokenizer import BYTE_PIECE

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
# llguidance allows a whole class of tokens at once where it can. Short classes serve strings near their `maxLength`.
_STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [_STRING_CHARACTER + count for count in ("{1,2}", "{1,4}", "{1,6}", "{1,8}", "{1,11}", "{1,16}", "+")]


class Vocabulary:
    """The vocabulary given to llguidance. Its ids come in blocks, each padded to whole 32-bit words of a mask.

    First are the model's tokens. A special token or a padding id has no bytes, and so is never allowed. With `opening`,
    the same tokens follow as they read at the start of a text, where SentencePiece drops a space. Last are every byte
    and an end token, which llguidance relies on and the model never sees.

    The special tokens in `shown` read as their text, so that a grammar can ask for them.
    """

    def __init__(self, tokenizer: Any, size: int, *, opening: bool, shown: Collection[int] = ()) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.words = -(-size // 32)
        padding = [b""] * (32 * self.words - size)
        texts = token_bytes(tokenizer, size, shown)
        first = token_bytes(tokenizer, size, shown, alone=True) if opening else texts
        self.size, self.first_offset = size, 32 * self.words if opening else 0
        self.text_row = self.row(token for token, text in enumerate(texts) if text)
        self.silent = frozenset(token for token, text in enumerate(texts) if text and not first[token])
        self.silent_row = self.row(self.silent)
        blocks = texts + padding + (first + padding if opening else [])
        self.inner = LLTokenizer(TokenizerWrapper(_Table(blocks)), slices=_SLICES)

    def row(self, tokens: Iterable[int]) -> np.ndarray:
        bits = np.zeros(32 * self.words, bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)


class _Table:
    """The tokenizer interface that `TokenizerWrapper` reads. It encodes text as bytes, only for llguidance's use."""

    bos_token_id = None

    def __init__(self, texts: list[bytes]) -> None:
        self._first_byte = len(texts)
        # llguidance marks a special token with 0xFF, which is in no UTF-8 text.
        usable = [b"" if b"\xff" in text else text for text in texts]
        self.tokens = [*usable, *(bytes([byte]) for byte in range(255)), b"\xff<end>"]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def token_bytes(tokenizer: Any, size: int, shown: Collection[int], *, alone: bool = False) -> list[bytes]:
    """What each token adds to a text, or `alone` starts one with. A special token adds nothing unless `shown`."""
    backend = tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    special = {*tokenizer.all_special_ids, *(token for token, added_token in added.items() if added_token.special)}
    special = {token for token in special if token not in shown}
    pieces = [(token not in special and backend.id_to_token(token)) or "" for token in range(size)]
    steps = _steps(backend.decoder and json.loads(backend.decoder.__getstate__()))
    if "ByteLevel" in steps:
        return [_from_byte_level(piece) for piece in pieces]
    decode = backend.decoder.decode if backend.decoder else " ".join
    before = [] if alone else ["a"]
    skipped = len(decode(before))

    def read(piece: str) -> bytes:
        if "ByteFallback" in steps and (byte := BYTE_PIECE.fullmatch(piece)) and int(byte[1], 16) > 127:
            return bytes.fromhex(byte[1])
        return decode([*before, piece])[skipped:].encode()

    return [read(piece) if piece else b"" for piece in pieces]


def _from_byte_level(piece: str) -> bytes:
    try:
        return bytes([_BYTE_OF[character] for character in piece])
    except KeyError:  # An added token is plain text.
        return piece.encode()


def _steps(decoder: dict[str, Any] | None) -> Sequence[str]:
    if not decoder:
        return ()
    return [decoder["type"], *(step for inner in decoder.get("decoders", ()) for step in _steps(inner))]
