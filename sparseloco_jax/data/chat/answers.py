"""From the places of the answers in a text to the tokens that count, each answer's end included."""

from typing import NamedTuple

import numpy as np

from sparseloco_jax.data.chat.messages import Json
from sparseloco_jax.data.config import SpecialTokens
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer


class Encoded(NamedTuple):
    """One rendered conversation."""

    tokens: np.ndarray
    counted: np.ndarray
    spelled: np.ndarray
    """The places of the special tokens that the messages spell, and that stayed tokens."""
    answers: list[tuple[list[int], list[int]]]
    """Of each, the added tokens before its last word, and those that close it."""


def encoded(
    tokenizer: HuggingFaceTokenizer,
    document: Json,
    tokens: np.ndarray,
    offsets: np.ndarray,
    mode: SpecialTokens,
) -> Encoded:
    """`document` is from `rendering.documents`, and `offsets` are its tokens' places in it."""
    text, (starts, ends) = document["text"], offsets.T

    def within(start: int, end: int) -> slice:
        return slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end))

    said, counted = np.zeros((2, len(tokens)), bool)
    for span in document["said"]:
        said[within(*span)] = True
    special = tokenizer.is_special[tokens]
    # Whoever adds an end of turn to a base model's tokenizer may not call it special.
    added = tokenizer.is_added[tokens]

    answers, closing, stop = [], [0], 0
    for spans in filter(None, document["answers"]):
        for span in spans:
            counted[within(*span)] = True
        start, stop = within(*spans[0]).start, within(*spans[-1]).stop
        last = start + int(np.flatnonzero(said[start:stop]).max(initial=-1)) + 1
        if not added[last:stop].any():
            # A template may leave the end of turn out of its tags, or let the next turn mark it.
            blank = (not text[starts[n] : ends[n]].strip() for n in range(stop, len(tokens)))
            following = stop + next((n for n, is_blank in enumerate(blank) if not is_blank), 0)
            if added[following : following + 1].any():
                counted[stop : following + 1], stop = True, following + 1
        tail = tokens[last:stop]
        closing = tail[special[last:stop]].tolist() or tail[added[last:stop]][-1:].tolist()
        answers.append((tokens[start:last][added[start:last]].tolist(), closing))
    for span in document["results"]:
        counted[within(*span)] = False
    spelled = [n for n in np.flatnonzero(said & special) if _spells(tokenizer, tokens[n], text)]
    # An answer may use a token such as a tool's tag, or be closed already. A token that marks out
    # the turns is text anywhere else, or a message could end itself and speak as another.
    marks = {*tokens[special & ~said].tolist(), tokenizer.end_token}
    is_last = ~np.append(said[1:], False)
    meant = [n for n in spelled if counted[n] and (tokens[n] not in marks or is_last[n])]
    kept = {"tokens": spelled, "auto": meant, "text": []}[mode]
    if (
        not closing
        and (end := tokenizer.end_token) is not None
        and end not in tokens[stop - 1 : stop]
    ):
        # Without this, a model would never learn to stop.
        tokens, counted = np.append(tokens[:stop], end), np.append(counted[:stop], True)
    for n in (n for n in reversed(spelled) if n < len(tokens) and n not in kept):
        letters = tokenizer.encode_literally([tokenizer.special[int(tokens[n])]])[0]
        tokens = np.concatenate([tokens[:n], letters, tokens[n + 1 :]])
        counted = np.insert(counted, n, np.repeat(counted[n], len(letters) - 1))
    return Encoded(tokens, counted, np.array(kept), answers)


def _spells(tokenizer: HuggingFaceTokenizer, token: int, text: str) -> bool:
    """The token for an unknown character is special too."""
    return tokenizer.special[int(token)] in text
