"""What trainers' wrappers and multimodal wrappers add to the names of weights."""

import re

TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What torch's wrappers call the module inside them. DDP and DeepSpeed say `module`."""
_ANYWHERE = re.compile(rf"(^|(?<=\.))(module|{'|'.join(TORCH_WRAPPERS)})\.")
_PEFT_AND_TRL = re.compile(r"^((pretrained_model|base_model\.model)\.)+")

TEXT_MODELS = ("language_model", "text_model", "llm")
"""What multimodal wrappers call the text model inside them."""
_TEXT_MODEL = re.compile(rf"^(model\.)?({'|'.join(TEXT_MODELS)})\.(model\.)*")
"""transformers 5.17 saves the text model of some wrappers with `model` twice."""
_BESIDE_TEXT = re.compile(
    r"(model\.)?(mtp|\w*(vision|visual|image|video|audio|projector|connector|aligner|merger)\w*)(\.|$)"
)


def unwrapped(name: str) -> str:
    return _ANYWHERE.sub("", name)


def unwrapped_in_checkpoint(name: str) -> str:
    """A checkpoint holds one model, so the prefixes of PEFT and TRL go too. In a module, they may tell models apart."""
    return _PEFT_AND_TRL.sub("", unwrapped(name))


def text_name(name: str) -> str:
    """What the text-only causal model calls a weight of a multimodal wrapper. Other names stay as they are."""
    if not (prefix := _TEXT_MODEL.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


def is_beside_text(name: str) -> bool:
    """Whether it belongs to a tower for images or audio, to its projector, or to an MTP head."""
    return bool(_BESIDE_TEXT.match(name))
