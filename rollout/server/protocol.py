"""The bodies of requests, with OpenAI's and vLLM's names. The engine checks the ranges of sampling parameters."""

import functools
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ..common import validate
from ..engine.params import MAX_N, MAX_TOP_LOGPROBS, SamplingParams

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A long list of bad items gives one error."""
TopK = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS, strict=False)]  # some clients send true
Count = Annotated[int, Field(ge=0, le=2**63 - 1)]

_MAX_MESSAGES = _MAX_PROMPTS = 1 << 16
"""They are checked in the event loop, which a body full of short ones would hold up for seconds."""
_UNSUPPORTED = {
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "modalities": ["text"],
    "return_token_offsets": False,
    "return_prompt_text": False,
    "return_assistant_tokens_mask": False,
    "skip_reading_prefix_cache": False,
    **dict.fromkeys(("logprob_token_ids", "logits_processors", "functions", "content_parts"), ()),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "prompt_embeds", "features", "verbosity")),
    **dict.fromkeys(("vllm_xargs", "extra_args", "kv_transfer_params", "mm_processor_kwargs", "media_io_kwargs")),
}
"""Each with the value that asks for nothing, which is accepted, as are null and an empty list or object."""
_WITHOUT_EFFECT = {
    *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("output_kind", "flat_logprobs", "skip_clone", "output_text_buffer_length", "include_obfuscation"),
}
_HINTS = {
    "chat_template": "a client cannot supply a template; set it on the tokenizer that the engine is given",
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "structured_outputs takes an object with one of json, regex, choice and grammar",
    ),
}


@functools.cache
def _field_names(body: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


class Body(BaseModel):
    """A field that is null has its default. One that is unknown is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)  # so defaults are not copied
    nullable: ClassVar[tuple[str, ...]] = ()
    """The fields in which null means something else."""

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = _field_names(cls), {}
        for name, value in given.items():
            if (value is None and name not in cls.nullable) or name in _WITHOUT_EFFECT:
                continue
            if name in known:
                kept[name] = value
            elif name not in _UNSUPPORTED:
                validate.known(ValueError, "field", [name[:80]], known, _HINTS)
            elif value not in (_UNSUPPORTED[name], [], {}):
                raise ValueError(f"{name} is not supported; leave it out")
        return kept


class EngineFields(Body):
    """The fields that go to `SamplingParams` as they are."""

    n: int = Field(default=SamplingParams.n, ge=1, le=MAX_N)
    min_tokens: int = SamplingParams.min_tokens
    temperature: float = SamplingParams.temperature
    top_p: float = SamplingParams.top_p
    top_k: int = SamplingParams.top_k
    min_p: float = SamplingParams.min_p
    repetition_penalty: float = SamplingParams.repetition_penalty
    presence_penalty: float = SamplingParams.presence_penalty
    frequency_penalty: float = SamplingParams.frequency_penalty
    logit_bias: Annotated[dict[Annotated[str, Field(max_length=16)], float], Field(fail_fast=True)] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = SamplingParams.ignore_eos
    seed: int | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    structured_outputs: dict[str, Any] | None = None
    return_kept_ids: bool = SamplingParams.return_kept_ids
    return_routed_experts: bool = SamplingParams.return_routed_experts


class Sampling(EngineFields):
    max_tokens: Count | None = None
    prompt_logprobs: TopK | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    routed_experts_prompt_start: Count = 0


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    model: str | None = None


class GenerationRequest(ModelRequest):
    request_id: str | None = Field(None, max_length=256)
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class OpenAIRequest(GenerationRequest, Sampling):
    response_format: ResponseFormat = ResponseFormat(type="text")
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that `response_format` asks for."""
        if (wanted := self.response_format).type == "json_schema" and wanted.json_schema:
            return wanted.json_schema.json_schema
        return {"type": "object"} if wanted.type == "json_object" else None

    @model_validator(mode="after")
    def _allow_one_constraint(self) -> Self:
        if self.structured_outputs is not None and self.answer_schema is not None:
            raise ValueError("give response_format or structured_outputs, not both")
        return self


class CompletionRequest(OpenAIRequest):
    nullable = ("max_tokens",)
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: TopK | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _bound_the_prompts(cls, given: Any) -> Any:
        if isinstance(given, list) and len(given) > _MAX_PROMPTS and not isinstance(given[0], int):
            raise ValueError(f"there are {len(given)} prompts, and the limit is {_MAX_PROMPTS}")
        return given


class Message(BaseModel):
    """Its other fields go to the template."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | Items[str | dict[str, Any]] | None = None
    tool_calls: Items[dict[str, Any]] | None = None


class Conversation(Body):
    """What the chat template reads."""

    messages: Items[Message] = Field([], max_length=_MAX_MESSAGES)
    tools: Items[dict[str, Any]] = []
    documents: Items[dict[str, Any]] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(OpenAIRequest, Conversation):
    messages: Items[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopK = 0
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    echo: Literal[False] = False


class GenerateSampling(Sampling):
    logprobs: TopK | None = None
    detokenize: bool = True


class GenerateRequest(GenerationRequest):
    token_ids: Items[int]
    sampling_params: GenerateSampling = GenerateSampling()
    return_token_ids: bool = False


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]
