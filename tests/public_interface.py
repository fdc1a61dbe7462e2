"""Describes what callers may rely on. `python -m tests.public_interface` prints it, and public_interface.txt pins it.

Annotations and whatever a class inherits from other packages are left out, since they vary with Python's version.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import tempfile

from ray.actor import ActorClass

import rollout
import rollout.integrations
import rollout.server
from rollout.__main__ import _parser
from rollout.engine.client.future import RequestFuture
from rollout.engine.client.stream import RequestStream
from rollout.engine.options import Options
from rollout.server.options import ServerOptions

from .models import tiny_model

PROTOCOLS = {"__aenter__", "__aexit__", "__await__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__"}
PROTOCOLS |= {"__aiter__", "__anext__", "__next__"}


class Verbatim(str):
    def __repr__(self):
        return str(self)


def spelled(value):
    """The same in every process: with no address, and no order that depends on hashes."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if isinstance(value, set | frozenset) and value:
        return f"{{{', '.join(sorted(map(spelled, value)))}}}"
    return f"<{type(value).__name__}>" if " at 0x" in repr(value) else repr(value)


def signature(function, bound=False):
    parameters = [
        own.replace(
            annotation=own.empty, default=own.empty if own.default is own.empty else Verbatim(spelled(own.default))
        )
        for own in list(inspect.signature(function).parameters.values())[bound:]
        if not (own.name.startswith("_") and own.kind is own.KEYWORD_ONLY)
    ]
    return str(inspect.Signature(parameters))


def describe_function(name, function, bound=False):
    return f"{'async ' * inspect.iscoroutinefunction(function)}def {name}{signature(function, bound)}"


def describe_fields(cls):
    """In their order, which matters to those who pass them by position."""
    if not dataclasses.is_dataclass(cls):
        defaults = getattr(cls, "_field_defaults", {})
        names = getattr(cls, "_fields", ())
        return {name: f"field {name}" + (f" = {spelled(defaults[name])}" if name in defaults else "") for name in names}
    lines = {}
    for field in dataclasses.fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        kind = "keyword field" if field.kw_only else "field"
        lines[field.name] = f"{kind} {field.name}" + (
            "" if default is dataclasses.MISSING else f" = {spelled(default)}"
        )
    return lines


def describe_member(name, member):
    if isinstance(member, property):
        return f"{'writable ' * bool(member.fset)}property {name}"
    if isinstance(member, classmethod | staticmethod):
        return f"{type(member).__name__} {describe_function(name, member.__func__, isinstance(member, classmethod))}"
    if inspect.isfunction(member):
        return describe_function(name, member, bound=True)
    return f"{name} = {spelled(member)}"


def package_of(cls):
    return cls.__module__.partition(".")[0]


def describe_class(name, cls, kind="class"):
    own = [base for base in cls.__mro__ if package_of(base) == package_of(cls)]
    public = [base for base in own[1:] if base.__name__ in rollout.__all__]
    hidden = [base for base in own if base not in public]
    foreign = [parent for base in hidden for parent in base.__bases__ if parent not in (*own, object)]
    bases = ", ".join(base.__name__ for base in public + foreign)
    if dataclasses.is_dataclass(cls):
        kind = "frozen dataclass" if cls.__dataclass_params__.frozen else "dataclass"
    fields = describe_fields(cls)
    members = {key: member for base in reversed(own) for key, member in vars(base).items() if key not in fields}
    special = PROTOCOLS if fields else PROTOCOLS | {"__init__"}
    lines = [describe_member(key, members[key]) for key in sorted(members) if key in special or key[0] != "_"]
    return block(f"{kind} {name}({bases})" if bases else f"{kind} {name}", [*fields.values(), *lines])


def describe(name, value):
    if isinstance(value, ActorClass):
        # `.remote()` is called alike whether or not the method is a coroutine.
        return [line.replace("async def", "def") for line in describe_class(name, value.__ray_actor_class__, "actor")]
    if inspect.isclass(value):
        return describe_class(name, value)
    return [describe_function(name, value) if inspect.isfunction(value) else f"{name} = {spelled(value)}"]


def describe_module(module):
    lines = [line for name in sorted(module.__all__) for line in describe(name, getattr(module, name))]
    return block(f"module {module.__name__}", lines)


def public_modules(package):
    """The modules and packages directly under it. Of a package, only what its own `__all__` names is public."""
    names = sorted(found.name for found in pkgutil.iter_modules(package.__path__))
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names if not name.startswith("_")]


def describe_commands():
    (commands,) = _parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        values = {0: "", None: " VALUE", "?": " [VALUE]", "*": " [VALUE ...]", "+": " VALUE [VALUE ...]"}
        flags = [
            f"{', '.join(flag.option_strings) or flag.dest}{values[flag.nargs]} = {spelled(flag.default)}"
            for flag in command._actions
            if flag.dest != "help"
        ]
        yield block(f"command rollout {name}", sorted(flags))


def describe_keys():
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("mixtral").config.save_pretrained(folder)
        with rollout.Engine(folder, device="cpu", loader="dummy", max_num_seqs=1) as engine:
            yield block("keys of stats()", sorted(engine.stats()))
            extras = {"return_routed_experts": True, "top_logprobs": 1, "top_k": 1, "return_kept_ids": True}
            outputs = engine.generate([[5]], {"max_tokens": 1, **extras})
            yield block("keys of to_tensors()", sorted(rollout.to_tensors(outputs)))
            yield block("keys of episodes_to_tensors()", sorted(rollout.episodes_to_tensors([outputs])))


def block(title, lines):
    return [title, *(f"    {line}" for line in lines)]


def present_form():
    options = [line for name, line in describe_fields(Options).items() if name != "model"]
    blocks = [
        describe_module(rollout),
        block("**options of Engine, RolloutActor and RolloutPool", sorted(options)),
        # Callers are given this future, and never make one.
        block(
            "result of submit() and resume()",
            [line for line in describe("future", RequestFuture) if "__init__" not in line],
        ),
        block("result of stream()", [line for line in describe("stream", RequestStream) if "__init__" not in line]),
        *describe_keys(),
        *describe_commands(),
        *map(describe_module, public_modules(rollout.integrations)),
        [line for line in describe_module(rollout.server) if "__init__" not in line],
        block("**options of serve and create_app", sorted(describe_fields(ServerOptions).values())),
    ]
    return "\n\n".join(map("\n".join, blocks)) + "\n"


if __name__ == "__main__":
    print(present_form(), end="")
