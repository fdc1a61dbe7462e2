"""What trainers' wrappers add to the names of weights."""

import re

TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What torch's wrappers call the module inside them. DDP and DeepSpeed say `module`."""
_ANYWHERE = re.compile(rf"(^|(?<=\.))(module|{'|'.join(TORCH_WRAPPERS)})\.")
_PEFT_AND_TRL = re.compile(r"^((pretrained_model|base_model\.model)\.)+")


def unwrapped(name: str) -> str:
    return _ANYWHERE.sub("", name)


def unwrapped_in_checkpoint(name: str) -> str:
    """A checkpoint holds one model, so the prefixes of PEFT and TRL go too. In a module, they may tell models apart."""
    return _PEFT_AND_TRL.sub("", unwrapped(name))
