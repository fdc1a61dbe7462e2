"""The bodies of the control routes' requests."""

import base64
import math
import re
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from ...distributed.nccl_channel import ID_BYTES
from ...weight_sync.broadcasts import ALIGNMENT, TensorSpec

_MAX_RANKS = 1 << 16
_MAX_SIZE = 1 << 40
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def _known_dtype(name: str) -> str:
    if name not in _DTYPES:
        raise ValueError(f"{name!r:.80} is not the name of a torch dtype, as 'bfloat16' is")
    return name


def _possible_shape(shape: list[int]) -> list[int]:
    if math.prod(filter(None, shape)) > _MAX_SIZE:
        raise ValueError(f"no weight has a shape as large as {shape!s:.80}")
    return shape


_Shape = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=8), AfterValidator(_possible_shape)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Packing(_Body):
    packed: bool = False
    packed_buffer_size_bytes: int = Field(1 << 30, ge=ALIGNMENT, le=_MAX_SIZE)
    packed_num_buffers: int = Field(2, ge=1, description="Has no effect on what is sent.")


class InitInfo(Packing):
    master_address: str | None = Field(None, min_length=1, max_length=255)
    master_port: int | None = Field(None, ge=1, le=65_535)
    nccl_unique_id_b64: str | None = None
    rank_offset: int = Field(ge=1, lt=_MAX_RANKS)
    world_size: int = Field(ge=2, le=_MAX_RANKS)
    backend: Literal["nccl", "gloo"] = "nccl"
    use_load_plan: bool = Field(False, description="Only speeds vLLM's loading up, as metadata does.")
    metadata: list | None = None

    @model_validator(mode="after")
    def _check_rendezvous(self) -> Self:
        address = (self.master_address, self.master_port)
        if address != (None, None) if self.nccl_unique_id_b64 else None in address:
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.nccl_unique_id_b64 and (len(self.unique_id) != ID_BYTES or self.backend != "nccl"):
            raise ValueError(f"nccl_unique_id_b64 must be {ID_BYTES} bytes in base64, and needs the backend nccl")
        return self

    @property
    def unique_id(self) -> bytes:
        return base64.b64decode(self.nccl_unique_id_b64 or "", validate=True)


class UpdateInfo(Packing):
    names: list[Annotated[str, Field(max_length=1024)]] = []
    dtype_names: list[Annotated[str, AfterValidator(_known_dtype)]] = []
    shapes: list[_Shape] = []
    src: int = Field(0, ge=0)
    is_checkpoint_format: Literal[True] = True

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(set(lengths := [len(self.names), len(self.dtype_names), len(self.shapes)])) > 1:
            raise ValueError(f"names, dtype_names and shapes must be equally long, but their lengths are {lengths}")
        return self

    @property
    def tensors(self) -> list[TensorSpec]:
        rows = zip(self.names, self.dtype_names, self.shapes, strict=True)
        return [TensorSpec(name, _DTYPES[dtype], tuple(shape)) for name, dtype, shape in rows]


class InitRequest(_Body):
    init_info: InitInfo


class StartRequest(_Body):
    is_checkpoint_format: Literal[True] = True


class UpdateRequest(_Body):
    update_info: UpdateInfo


class FinishRequest(_Body):
    weight_version: str | Annotated[int, Field(gt=-(10**18), lt=10**18)] | None = None

    @property
    def version(self) -> int | None:
        """Versions are numbers here, so with any other label the update gets the next number."""
        return int(label) if re.fullmatch(r"-?[0-9]{1,18}", label := str(self.weight_version)) else None


class CheckpointRequest(FinishRequest):
    model_path: str = Field(min_length=1, max_length=4096)


class ResetRequest(_Body):
    reset_running_requests: bool = False
