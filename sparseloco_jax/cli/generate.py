"""`sparseloco generate`."""

import logging

import tyro

from sparseloco_jax import models
from sparseloco_jax.cli.saved import load_decoder
from sparseloco_jax.data.chat.template import chat_prompt
from sparseloco_jax.errors import UserError, printable
from sparseloco_jax.models.config import stop_tokens

_log = logging.getLogger(__name__)


def _generate(
    model: str,
    /,
    prompt: str = "",
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    tokenizer: str | None = None,
    chat: bool = False,
    system: str | None = None,
    round: int | None = None,
) -> None:
    """Prints a prompt and the model's continuation of it.

    Args:
        model: A run, a swarm, an exported folder, or a Hugging Face model by name.
        prompt: The text to continue. Default: the start of a document.
        max_new_tokens: Stop after this many tokens, or at one of the model's stop tokens.
        temperature: 0 always takes the likeliest token.
        top_p: Sample from the fewest likeliest tokens that hold this much probability.
        seed: The same seed gives the same text.
        tokenizer: A tokenizer by name or path, for a model that holds none.
        chat: Send the prompt as a user's message, through the chat template, and print the answer.
        system: With --chat, a system message to put before it.
        round: A run's checkpoint, or a swarm's milestone or recent round. Default: the newest.
    """
    if system is not None and not chat:
        raise UserError("--system needs --chat.")
    if chat and not prompt:
        raise UserError("--chat needs a message in --prompt.")
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError as error:
        raise UserError("The prompt is not valid UTF-8.") from error
    saved = load_decoder(model, tokenizer, "generate", chat, round=round)
    if chat:
        turns = {"system": system, "user": prompt}.items()
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        tokens = chat_prompt(saved.tokenizer, messages)
    else:
        tokens = saved.tokenizer.encode(prompt)
    if saved.model.context and len(tokens) > saved.model.context:
        _log.warning(
            "The prompt has %d tokens, and the model's context only %d, so it sees just the end.",
            len(tokens),
            saved.model.context,
        )
    with saved.on_mesh():
        new = models.generate(
            saved.model,
            saved.params,
            tokens,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_tokens=stop_tokens(saved.model.generation_settings),
        )
    print(printable(saved.tokenizer.decode(new if chat else [*tokens, *new])))


def main(argv: list[str]) -> None:
    tyro.cli(_generate, args=argv, prog="sparseloco generate")
