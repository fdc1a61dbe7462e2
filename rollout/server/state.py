"""What the routes of one app share. A route gets it by taking an argument of the type `State`."""

import time
from typing import Annotated

from fastapi import Depends, Request

from ..engine.client.engine_client import EngineClient
from ..errors import ConfigError
from .cache_salts import CacheSalts
from .chat.formats import choose_format
from .control.trainer import TrainerConnection
from .errors import ApiError
from .gate import Gate
from .options import ServerOptions
from .prompts import PromptEncoder
from .text import Vocabulary


class ServerState:
    def __init__(self, engine: EngineClient, options: ServerOptions) -> None:
        self.engine, self.options, self.created = engine, options, int(time.time())
        self.model = engine._connection().model
        self.model_name = options.model_name or self.model.name
        if options.enable_return_routed_experts and not self.model.route_shape[0]:
            raise ConfigError("enable_return_routed_experts needs a model with experts, of a native family")
        self.encoder = PromptEncoder(self.model)
        self.vocabulary = Vocabulary(self.model.tokenizer)
        self.chat_format = choose_format(
            self.model.tokenizer, options.response_template, bool(options.reasoning_parser)
        )
        self.cache_salts = CacheSalts(engine._connection())
        self.gate = Gate(options.max_queued_samples)
        self.trainer: TrainerConnection | None = None
        """The one that is connected for weight transfers."""

    @property
    def is_updating(self) -> bool:
        """Whether a weight update is open that only a control call can finish."""
        return bool(self.trainer and self.trainer.is_updating)

    def check_model(self, name: str | None) -> None:
        """Unless the operator has named the model, any name will do."""
        if name and self.options.model_name and name != self.model_name:
            message = f"The model {name!r:.200} does not exist; this server has {self.model_name!r}"
            raise ApiError(404, message, param="model")


async def _state_of(request: Request) -> ServerState:
    return request.app.state.server


State = Annotated[ServerState, Depends(_state_of)]
