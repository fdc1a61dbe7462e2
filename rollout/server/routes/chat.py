"""`/v1/chat/completions`, with tools and reasoning."""

import functools
from array import array
from typing import Any

from fastapi import APIRouter, Response

from ...engine.detokenizer import SampleText
from ...engine.protocol import Sample
from ...errors import InvalidRequestError
from .. import logprobs
from ..chat.formats import END_THINK, THINK, chat_parsing
from ..chat.messages import functions_of
from ..chat.parser import MessageParser
from ..chat.plan import plan_answer
from ..generation import Generation
from ..protocol import ChatRequest, NamedToolChoice
from ..response import GenerationResponse
from ..state import ServerState, State

_PREFIX_TOKENS = 256
"""How much of a prompt's end is read, to see whether the template has begun the answer."""

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(request: ChatRequest, state: State) -> Response:
    return GenerationResponse(ChatGeneration(state, request))


class ChatGeneration(Generation):
    id_prefix, tokenises = "chatcmpl-", True

    def __init__(self, state: ServerState, request: ChatRequest) -> None:
        super().__init__(state, request, request)
        self._request = request
        self._readers: dict[int, tuple[SampleText, MessageParser]] = {}

    def prepare(self) -> None:
        request, encoder = self._request, self.state.encoder
        max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        if max_tokens == 0:
            raise InvalidRequestError("max_tokens must be at least 1")
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs=true")
        ids = encoder.encode_chat(request, overlong=request.truncate_prompt_tokens is not None)
        prompt = encoder.truncate(ids, request, max_tokens)
        encoder.require_room(prompt, max_tokens or 1)
        prefix = self._prefix(prompt)
        self._answer = answer = plan_answer(request, self.state.chat_format, prefix)
        self._require_tools_in(prompt)
        if answer.template:
            chat_parsing()  # fails now, and not after generating
        self._new_parser = functools.partial(MessageParser, answer.template, prefix, answer.functions)
        self.plan(
            [prompt], max_tokens, request.top_logprobs, request.prompt_logprobs, structured_outputs=answer.constraint
        )

    def choice(self, index: int, part: Sample) -> dict[str, Any]:
        request, vocabulary = self._request, self.state.vocabulary
        message = self._message(index, part)
        fields = self.common_fields(index, part, request.return_token_ids) | {"logprobs": None}
        if message.get("tool_calls") and part.finish_reason == "stop":
            fields["finish_reason"] = "stop" if isinstance(request.tool_choice, NamedToolChoice) else "tool_calls"
        if request.logprobs:
            tops = logprobs.likeliest(part, self.params)
            fields["logprobs"] = logprobs.for_chat(part, tops, vocabulary, request.return_tokens_as_token_ids)
        return fields | {"delta" if self.streams else "message": message}

    def envelope(self, choices: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "chat.completion.chunk" if self.streams else "chat.completion",
            "created": self.created,
            "model": self.state.model_name,
            "choices": choices,
            "prompt_token_ids": self.prompts[0].tolist() if first and self._request.return_token_ids else None,
            "prompt_logprobs": self.prompt_logprobs(0) if first else None,
        }

    def _prefix(self, prompt: array) -> str:
        """What the grammar and the parser take to come before the answer."""
        request, decode = self._request, self.state.vocabulary.decode
        if not request.chat_template_kwargs.get("continue_final_message", request.continue_final_message):
            return decode(prompt[-_PREFIX_TOKENS:])
        turn = decode(self.state.encoder.last_turn(prompt))
        is_thinking = self.state.chat_format.thinks and turn.rfind(THINK) > turn.rfind(END_THINK)
        return f"{THINK}\n" if is_thinking else decode(prompt)

    def _require_tools_in(self, prompt: array) -> None:
        """A named function leaves the model no choice, so it need not be shown, just as a `response_format` is not."""
        request = self._request
        if self.state.encoder.shows_tools or not request.tools or isinstance(request.tool_choice, NamedToolChoice):
            return
        text = self.state.vocabulary.decode(prompt)
        if unseen := next((name for name in functions_of(request.tools) if name not in text), None):
            raise InvalidRequestError(
                f"this model's chat template leaves tools out, so it would not see {unseen!r}; describe the tools in "
                "a message, or name one function in tool_choice"
            )

    def _message(self, index: int, part: Sample) -> dict[str, Any]:
        """Or its next delta."""
        request, message = self._request, dict[str, Any]()
        if index not in self._readers:
            markers = self.state.chat_format.marker_ids if self._answer.template else frozenset()
            detokenizer = self.state.vocabulary.detokenizer(request.skip_special_tokens, markers)
            include_stop = request.include_stop_str_in_output
            text = SampleText(detokenizer, self.prompts[0], self.params.stop, include_stop, markers)
            self._readers[index], message["role"] = (text, self._new_parser()), "assistant"
        text, parser = self._readers[index]
        last = bool(part.finish_reason)
        reasoning, content, calls = parser.add(text.add(part.tokens, part.stop_reason, last), last=last)
        if not self.streams:
            message["content"] = content or (None if reasoning or calls else "")
        elif content or message:
            message["content"] = content
        if request.include_reasoning and (reasoning or not self.streams):
            message["reasoning"] = message["reasoning_content"] = reasoning or None
        if calls := calls if request.parallel_tool_calls else calls[:1]:
            message["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls)] if self.streams else calls
        return message
