"""Decides from `tools`, `tool_choice` and `response_format` how an answer is constrained, and how it is parsed."""

from typing import Any, NamedTuple

from ...errors import InvalidRequestError
from ..protocol import ChatRequest, NamedToolChoice
from .formats import END_THINK, THINK, ChatFormat, builtin_template
from .grammar import answer_grammar
from .messages import functions_of


class AnswerPlan(NamedTuple):
    constraint: dict[str, Any] | None
    """The engine's `structured_outputs`."""
    template: dict[str, Any] | None
    """The response template. Without one, all the text is content."""
    functions: dict[str, dict[str, Any]]
    """Those that may be called."""


def plan_answer(request: ChatRequest, model: ChatFormat, prefix: str) -> AnswerPlan:
    """`prefix` is the end of the prompt."""
    functions, schema = _callable_functions(request), request.answer_schema
    forced = request.tool_choice not in ("auto", "none")
    if request.structured_outputs is not None:
        if functions:
            raise InvalidRequestError("structured_outputs leaves no room for a tool call; set tool_choice to 'none'")
        return AnswerPlan(request.structured_outputs, None, {})
    if functions and not forced and not model.parses_tools:
        raise InvalidRequestError(
            "tool_choice 'auto' needs a model whose format for tool calls is known; give the server a "
            "response_template, or set tool_choice to 'none', 'required' or a function"
        )
    strict = any(tool["function"].get("strict") for tool in request.tools if tool["function"]["name"] in functions)
    free = not forced and schema is None
    if free and strict and model.custom:
        raise InvalidRequestError(
            "strict cannot be enforced in the format of this model's response template; set it to false, or set "
            "tool_choice to 'required' or a function"
        )
    if free and not strict:
        template = model.custom or builtin_template(model.tool_style if functions else None, model.thinks)
        return AnswerPlan(None, template, functions)

    # A model with no built-in format can still be made to write a call as plain JSON.
    style = (model.tool_style or "llama3_json") if functions else None
    thinks = model.thinks and not prefix.rstrip().endswith(END_THINK)
    if schema is not None and not style and not thinks:
        return AnswerPlan({"json": schema}, None, {})
    grammar = answer_grammar(
        model,
        thought="begun" if prefix.rstrip().endswith(THINK) and thinks else "optional" if thinks else "none",
        schema=None if forced else schema,
        functions=functions,
        free_text=free,
        parallel=request.parallel_tool_calls and not isinstance(request.tool_choice, NamedToolChoice),
    )
    return AnswerPlan({"grammar": grammar}, builtin_template(style, thinks), functions)


def _callable_functions(request: ChatRequest) -> dict[str, dict[str, Any]]:
    functions, choice = functions_of(request.tools), request.tool_choice
    if isinstance(choice, NamedToolChoice):
        if (name := choice.function.name) not in functions:
            raise InvalidRequestError(f"tool_choice names {name!r:.80}, which is not among the tools")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise InvalidRequestError("tool_choice 'required' needs tools")
    return {} if choice == "none" else functions
