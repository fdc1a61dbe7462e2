"""Chat messages whose content is a list of parts, and prompts with media."""

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from rollout import Engine, InvalidRequestError

from ...models import SMOL, fixed, tiny_model

TEXT = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
TEMPLATES = {
    "reads": ("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}", "<One><two>"),
    "fails": ("{{ '>' + messages[0].content }}", ">One\ntwo"),
    "prints": (">{{ messages[0].content }}", ">One\ntwo"),
    "drops": (">{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}", ">One\ntwo"),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    tokenizer, folder = AutoTokenizer.from_pretrained(SMOL), tmp_path_factory.mktemp("parts")
    tiny_model(vocab_size=len(tokenizer), hidden_size=32).save_pretrained(folder)
    with Engine(folder, device="cpu", tokenizer=tokenizer, max_num_seqs=4, kv_cache_bytes=1 << 20) as engine:
        yield engine


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_text_parts_reach_the_prompt_whatever_the_template_does_with_a_list(engine, template, expected):
    padded = [part | {"image": None} for part in TEXT]  # as Arrow gives them, if another row has an image
    for content in (TEXT, padded):
        chat = [{"role": "user", "content": content}]
        (output,) = engine.generate([chat], fixed(1), chat_template_kwargs={"chat_template": template})
        assert engine.tokenizer.decode(output.prompt_token_ids) == expected


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image"}, "image"),
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "image_url"),
        ({"type": "video", "video": np.zeros((2, 4, 4, 3))}, "video"),
        ({"type": "input_audio", "input_audio": {}}, "input_audio"),
        ({"audio": "a.wav"}, "audio"),
        (Image.new("RGB", (4, 4)), "image"),
    ],
)
def test_media_in_a_chat_are_refused(engine, part, kind):
    chat = [{"role": "system", "content": "Look."}, {"role": "user", "content": [*TEXT, part]}]
    with pytest.raises(InvalidRequestError, match=f"prompt 1: chat message 1 has a part of type '{kind}'.* text only"):
        engine.generate(["Hello", chat], fixed(1))


def test_images_beside_the_content_are_refused(engine):
    message = {"role": "user", "content": "Look."}
    engine.generate([[message | {"images": images}] for images in (None, [])], fixed(1))
    with pytest.raises(InvalidRequestError, match=r"chat message 0 has images.* text only"):
        engine.generate([[message | {"images": ["a.png"]}]], fixed(1))


@pytest.mark.parametrize(
    ("name", "media"), [("multi_modal_data", {"image": object()}), ("pixel_values", np.ones((2, 3)))]
)
def test_the_media_of_vllm_s_prompts_and_of_a_processor_s_output_are_refused(engine, name, media):
    prompt = {"prompt": "<image>", name: media}
    for prompts in (prompt, [prompt]):
        with pytest.raises(InvalidRequestError, match=f"{name} .* text only"):
            engine.generate(prompts, fixed(1))
