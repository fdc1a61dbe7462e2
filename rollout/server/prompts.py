"""From a request's text or messages to token ids that fit the context. Nothing here may run in the event loop."""

import contextlib
import functools
import re
from array import array
from collections.abc import Iterator
from typing import Any

from ..engine.client.prompts import Encoder, TooLongError
from ..engine.protocol import ModelInfo
from ..errors import InvalidRequestError
from .chat.messages import template_arguments, template_messages, template_source
from .chat.special_names import SpecialNames
from .errors import ApiError
from .protocol import Conversation, OpenAIRequest

MAX_COUNTED_TOKENS = 1 << 20
"""Text that is only counted, or will be truncated, may be longer than the context."""


class PromptEncoder:
    def __init__(self, model: ModelInfo) -> None:
        self._limit, self._template = model.max_model_len, template_source(model.tokenizer)
        self.shows_tools = bool(re.search(r"\btools\b", self._template))
        """Whether the chat template reads a request's tools."""
        self._vocab_size, self._names = model.vocab_size, SpecialNames(model.tokenizer)
        self._plain = self._encoders(model.tokenizer)

    def encode(self, prompt: str | list[int], *, add_special_tokens: bool = True, overlong: bool = False) -> array:
        encoder = self._plain[overlong]
        with self._naming_the_context():
            ids = encoder.encode_text(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        return encoder.check_ids(ids)

    def encode_chat(self, chat: Conversation, *, overlong: bool = False) -> array:
        """A special token's name in a message is encoded as plain text, so a tool's output cannot forge a turn."""
        if chat.add_special_tokens:
            raise InvalidRequestError("add_special_tokens is not supported with messages; the template adds them")
        given = [template_messages(chat, self._template), template_arguments(chat)]
        hidden = given if chat.chat_template_kwargs.get("sanitize_control_tokens") is False else self._names.hide(given)
        encoders = self._plain if hidden == given else self._for_hidden_names
        with self._naming_the_context():
            return encoders[overlong].encode(*hidden)

    def last_turn(self, ids: array) -> array:
        """What follows the last special token."""
        return ids[next((at + 1 for at in reversed(range(len(ids))) if ids[at] in self._names.ids), 0) :]

    def truncate(self, ids: array, request: OpenAIRequest, max_tokens: int | None) -> array:
        """-1 keeps as many as leave room for the completion."""
        if (kept := request.truncate_prompt_tokens) is None:
            return ids
        kept = max(self._limit - (1 if max_tokens is None else max_tokens), 1) if kept == -1 else kept
        return ids[:kept] if request.truncation_side == "right" else ids[max(len(ids) - kept, 0) :]

    def require_room(self, prompt: array, new_tokens: int) -> None:
        if not prompt:
            raise InvalidRequestError("the prompt is empty; at least 1 token is needed")
        if (total := len(prompt) + new_tokens) > self._limit:
            raise self._overflow(
                f"you requested {new_tokens} output tokens and your prompt contains {len(prompt)} input tokens, "
                f"for a total of {total} tokens"
            )

    @functools.cached_property
    def _for_hidden_names(self) -> dict[bool, Encoder]:
        return self._encoders(self._names.closing_tokenizer())

    def _encoders(self, tokenizer: Any) -> dict[bool, Encoder]:
        """By whether the text may be longer than the context."""
        fitting = Encoder(tokenizer, self._vocab_size, self._limit)
        return {False: fitting, True: fitting.with_limit(max(MAX_COUNTED_TOKENS, self._limit))}

    @contextlib.contextmanager
    def _naming_the_context(self) -> Iterator[None]:
        try:
            yield
        except TooLongError as error:
            raise self._overflow(f"your prompt is longer: {error}") from None

    def _overflow(self, cause: str) -> ApiError:
        """Harnesses know an overflow by these first words."""
        message = f"This model's maximum context length is {self._limit} tokens. However, {cause}."
        return ApiError(400, message, param="input_tokens")
