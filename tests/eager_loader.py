"""A loader that, like Megatron's, asks for its GPU as it is imported."""

import os

import torch

from .models import tiny_model

MASK_AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")
if "ROLLOUT_FAKE_GPUS" in os.environ:
    GPU_AT_IMPORT = MASK_AT_IMPORT
else:
    GPU_AT_IMPORT = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"


def load(context):
    assert GPU_AT_IMPORT == MASK_AT_IMPORT == context.options["gpus"][context.tp_rank]
    return tiny_model().state_dict()
