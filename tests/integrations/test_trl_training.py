import math
import re

import peft
import pytest
import torch
import transformers

from rollout.integrations.trl import attach

from ..byte_tokenizer import byte_tokenizer
from ..marks import slow_except
from ..models import EOS, oracle_logits, tiny_model
from ..multimodal import tiny_wrapper
from .trl_runs import (
    CHATS,
    PARTS_TEMPLATE,
    PLAIN,
    TOKENS,
    TOOL_USE,
    RecordingEngine,
    RecordingPool,
    assert_on_policy,
    gaps,
    new_trainer,
    policy,
    save_policy,
    tiny_tokenizer,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def engine(folder):
    with RecordingEngine(folder, device="cpu") as engine:
        yield engine


@pytest.fixture
def attached(engine, tmp_path):
    def make(*arguments, **settings):
        trainer = new_trainer(engine, tmp_path, *arguments, **settings)
        attach(trainer, engine)
        return trainer

    return make


def trained(trainer, **arguments):
    trainer.train(**arguments)
    assert_on_policy(trainer.batches)
    return trainer


def ids_of(trainer):
    return [batch.ids for batch in trainer.batches if batch.training]


def updates(trainer):
    return [(batch.step, batch.stats["weight_updates"]) for batch in trainer.batches]


def assert_trains_on_current_weights(engine, output_dir, sleep, **settings):
    trainer = new_trainer(
        engine, output_dir, model=policy(seed=1), max_steps=3, vllm_enable_sleep_mode=sleep, **settings
    )
    attach(trainer, engine)
    assert engine.stats()["sleeping_replicas"] == sleep
    trained(trainer)
    assert updates(trainer) == [(0, 1), (1, 2), (2, 3)]
    assert [batch.stats["sleeping_replicas"] for batch in trainer.batches] == [sleep] * 3
    assert [entry["engine/weight_version"] for entry in trainer.state.log_history[:3]] == [0, 1, 2]
    assert len(gaps(trainer)) == 3 and max(gaps(trainer)) <= 1e-4
    assert (oracle_logits(trainer.model, [5, 6]) - oracle_logits(policy(seed=1), [5, 6])).abs().max() > 0.1
    return trainer


@pytest.mark.parametrize("sleep", [False, True], ids=["awake", "sleeping"])
def test_each_step_samples_from_the_trainer_s_current_weights(engine, tmp_path, sleep):
    assert_trains_on_current_weights(engine, tmp_path, sleep)


@pytest.mark.gpu
@pytest.mark.parametrize("sleep", [False, True], ids=["awake", "sleeping"])
def test_an_engine_shares_a_gpu_with_the_trainer(folder, tmp_path, sleep):
    with RecordingEngine(folder, device="cuda", dtype="float32") as engine:
        trainer = assert_trains_on_current_weights(engine, tmp_path, sleep, use_cpu=False)
    assert trainer.model.device.type == "cuda"


@pytest.mark.gpu
def test_a_pool_sleeps_on_the_trainer_s_gpu(local_ray, folder, tmp_path):
    with RecordingPool(folder, devices=[0], dtype="float32") as pool:
        trainer = assert_trains_on_current_weights(pool, tmp_path, sleep=True, use_cpu=False)
        assert pool.update_weights(trainer.model).transport == "ipc"


@pytest.mark.gpu
def test_a_bf16_trainer_s_weights_arrive_exactly(folder, tmp_path):
    """The oracle is an engine that loads each step's checkpoint, since in bf16 transformers rounds differently."""
    with RecordingEngine(folder, device="cuda", dtype="bfloat16") as engine:
        settings = {"use_cpu": False, "bf16": True, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
        trainer = new_trainer(engine, tmp_path, oracle=False, **settings)
        attach(trainer, engine)
        trainer.train()
    assert [batch.step for batch in trainer.batches] == [0, 1, 2]
    for batch, saved in zip(trainer.batches, [folder, *sorted(tmp_path.glob("checkpoint-[12]"))], strict=True):
        with RecordingEngine(saved, device="cuda", dtype="bfloat16", loader="auto") as loaded:
            for output, sample in zip(batch.turns[0], batch.samples, strict=True):
                (scores,) = loaded.score([output.prompt_token_ids + sample.token_ids])
                assert scores[-len(sample.token_ids) :] == sample.logprobs


def test_chat_prompts_are_templated_with_the_trainer_s_arguments(attached):
    trainer = trained(attached(CHATS, chat_template_kwargs={"greeting": "hi "}))
    texts = {trainer.processing_class.decode(output.prompt_token_ids) for output in trainer.batches[0].turns[0]}
    assert len(texts) == 2 and texts <= {f"hi u:{text}<eos>a:" for text in PLAIN}


def test_lora_is_merged_into_what_the_engine_gets(attached):
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    trainer = trained(attached(extras={"peft_config": lora}, learning_rate=2e-2, beta=0.1))
    with trainer.model.disable_adapter():
        base = oracle_logits(trainer.model, [5, 6])
    torch.testing.assert_close(base, oracle_logits(policy(), [5, 6]), rtol=0, atol=0)
    assert (oracle_logits(trainer.model, [5, 6]) - base).abs().max() > 0.1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, [(0, 1), (0, 1), (1, 2), (1, 2)]),
        ({"steps_per_generation": 2, "max_steps": 4}, [(0, 1), (2, 2)]),
        ({"num_iterations": 2, "max_steps": 4}, [(0, 1), (2, 2)]),
    ],
)
def test_weights_are_sent_only_when_a_new_step_generates(attached, settings, expected):
    trainer = trained(attached([PLAIN[0]] * 8, **settings))
    assert updates(trainer) == expected
    samples = [tuple(ids) for batch in ids_of(trainer) for ids in batch if len(ids) == 8]
    assert len(set(samples)) == len(samples) > 8


def test_the_seed_decides_the_samples_and_evaluation_does_not_disturb_them(attached):
    same = [PLAIN[0]] * 8
    first = trained(attached(same))
    evaluated = trained(attached(same, eval_strategy="steps", eval_steps=1, num_generations_eval=2, eval_on_start=True))
    assert ids_of(evaluated) == ids_of(first)
    assert [(batch.step, len(batch.ids)) for batch in evaluated.batches if not batch.training] == [
        (step, 8) for step in range(3)
    ]
    assert [count - 2 for _, count in updates(evaluated)] == [1, 1, 2, 2, 3]
    assert ids_of(trained(attached(same, seed=1)))[0] != ids_of(first)[0]
    assert ids_of(trained(attached(same, generation_kwargs={"seed": 1})))[0] != ids_of(first)[0]


def test_a_resumed_run_samples_what_the_whole_run_did(attached, tmp_path):
    whole = trained(attached(max_steps=3, save_strategy="steps", save_steps=1))
    resumed = trained(attached(model=policy(seed=1), max_steps=3), resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert [batch.step for batch in resumed.batches] == [1, 2]
    assert ids_of(resumed) == ids_of(whole)[1:]


def test_a_step_number_that_comes_back_with_other_weights_is_synced_again(attached):
    trainer = attached(max_steps=1)
    trained(trained(trainer))
    assert updates(trainer) == [(0, 1), (0, 2)]

    trainer.evaluate()
    trainer.model.load_state_dict(policy(seed=1).state_dict())
    trainer.evaluate()
    assert updates(trainer)[2:] == [(1, 3), (1, 3), (1, 4), (1, 4)]
    assert_on_policy(trainer.batches)


def test_a_run_that_was_interrupted_can_be_started_again(attached):
    trainer = attached(max_steps=1)
    hook = trainer.model.lm_head.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    hook.remove()
    trainer.model.load_state_dict(policy(seed=1).state_dict())
    assert updates(trained(trainer)) == [(0, 1), (0, 2)]


def test_evaluation_after_training_uses_the_best_model(attached):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    trainer = attached(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, **best)
    trainer.train()
    assert trainer.state.best_global_step == 1
    trainer.evaluate()
    assert trainer.batches[-1].step == trainer.batches[-3].step == 2
    assert_on_policy(trainer.batches)


@pytest.mark.parametrize(
    ("settings", "replayed", "warned"),
    [
        ({"temperature": 0.7}, False, False),
        ({"temperature": 0.7, "top_k": 5, "top_p": 0.9}, True, False),
        ({"top_k": 100, "generation_kwargs": {"min_new_tokens": 4, "suppress_tokens": [5, 6]}}, True, False),
        ({"top_p": 0.8, "min_p": 0.05}, False, True),
        ({"top_k": 5, "repetition_penalty": 1.5}, False, True),
        ({"top_k": 5, "generation_kwargs": {"logit_bias": {5: 3.0}}}, False, True),
        pytest.param({"generation_kwargs": {"bad_words": ["ab"]}}, False, True, marks=pytest.mark.slow),
        pytest.param(
            {"top_k": 9, "generation_kwargs": {"allowed_token_ids": [5, 6]}}, True, False, marks=pytest.mark.slow
        ),
    ],
)
def test_the_importance_ratio_is_one_whatever_shapes_the_distribution(attached, caplog, settings, replayed, warned):
    trainer = trained(attached(max_steps=1, **settings))
    params = trainer.batches[0].turns[0][0].params
    assert all(getattr(params, name) == value for name, value in settings.items() if name != "generation_kwargs")
    assert params.return_kept_ids == replayed
    assert ("the importance correction leaves out" in caplog.text) == warned
    assert len(gaps(trainer)) == 1 and max(gaps(trainer)) <= 1e-4


def test_completions_follow_the_trainer_s_regex(tmp_path):
    model, tokenizer = tiny_model("llama"), byte_tokenizer()
    model.config.save_pretrained(tmp_path / "policy")
    with RecordingEngine(tmp_path / "policy", device="cpu", tokenizer=tokenizer) as engine:
        settings = {"vllm_structured_outputs_regex": "[0-9]{2}", "extras": {"processing_class": tokenizer}}
        trainer = new_trainer(engine, tmp_path, model=model, max_steps=1, **settings)
        attach(trainer, engine)
        trained(trainer)
    samples = [output.outputs[0] for output in trainer.batches[0].turns[0]]
    assert samples and all(re.fullmatch("[0-9]{2}", sample.text) and sample.stop_reason == EOS for sample in samples)


@pytest.mark.parametrize("corrected", [True, False])
def test_the_correction_reaches_the_loss_of_an_engine_that_computes_differently(folder, tmp_path, corrected):
    with RecordingEngine(folder, device="cpu") as engine:
        bounds = {"vllm_importance_sampling_clip_min": 0.999999, "vllm_importance_sampling_clip_max": 1.000001}
        trainer = new_trainer(engine, tmp_path, max_steps=1, vllm_importance_sampling_correction=corrected, **bounds)
        trainer.model.model.norm.variance_epsilon = 100.0  # a difference that no config shows
        attach(trainer, engine)
        trainer.train()
    assert trainer.batches[0].error > 0.1
    assert (trainer.state.log_history[0]["grad_norm"] == 0) == corrected


def test_generation_kwargs_take_the_names_of_transformers_and_of_vllm(attached):
    given = {"max_new_tokens": 6, "min_new_tokens": 2, "stop_strings": ["ab"], "suppress_tokens": [9], "top_k": None}
    given |= {"presence_penalty": 0.5, "logit_bias": {7: 1.0}, "stop_token_ids": [8], "use_cache": True}
    trainer = trained(attached(max_steps=1, top_k=3, generation_kwargs=given))
    params = trainer.batches[0].turns[0][0].params
    assert (params.max_tokens, params.min_tokens, params.stop, params.top_k) == (6, 2, ("ab",), 0)
    assert (params.presence_penalty, params.logit_bias) == (0.5, {7: 1.0, 9: -math.inf})
    assert params.stop_token_ids == (EOS, 8)


def test_greedy_decoding_needs_no_correction(attached):
    greedy = {"generation_kwargs": {"do_sample": False}, "vllm_importance_sampling_correction": False}
    trainer = trained(attached(max_steps=1, **greedy))
    assert len(set(map(tuple, trainer.batches[0].ids))) == 2


@pytest.mark.parametrize(("given", "end"), [({}, 9), ({"eos_token_id": 8}, 8), ({"ignore_eos": True}, None)])
def test_samples_end_on_the_trainer_s_eos_and_not_on_the_checkpoint_s(attached, given, end):
    model, tokenizer = policy(), tiny_tokenizer()
    tokenizer.eos_token, model.generation_config.eos_token_id, model.config.eos_token_id = TOKENS[9], 9, 9
    given = given | {"logit_bias": {EOS: 4.0, 8: 4.0, 9: 4.0}}
    trainer = trained(attached(model=model, extras={"processing_class": tokenizer}, generation_kwargs=given))
    samples = [ids for batch in ids_of(trainer) for ids in batch]
    assert {token for ids in samples for token in ids[:-1]} & {EOS, 8, 9} == {EOS, 8, 9} - {end}
    assert {ids[-1] for ids in samples if len(ids) < 8} == {end} - {None}


@pytest.mark.parametrize("sleep", [False, True], ids=["awake", "sleeping"])
def test_tool_turns_go_through_the_engine(attached, sleep):
    trainer = trained(attached(CHATS, vllm_enable_sleep_mode=sleep, **TOOL_USE))
    assert updates(trainer) == [(0, 1), (1, 2)]
    assert len(gaps(trainer)) == 2 and max(gaps(trainer)) <= 1e-4
    batch = trainer.batches[0]
    assert {"role": "tool", "name": "add", "content": "7"} in [message for own in batch.completions for message in own]
    wholes = [output.prompt_token_ids + ids for output, ids in zip(batch.turns[0], batch.ids, strict=True)]
    assert batch.turns[1]
    for output in batch.turns[1]:
        assert trainer.processing_class.decode(output.prompt_token_ids).endswith("t:7<eos>a:")
        sampled = output.prompt_token_ids + output.outputs[0].token_ids
        assert any(
            whole[: len(sampled)] == sampled[: len(whole)]
            for whole in wholes
            if len(whole) >= len(output.prompt_token_ids)
        )


def test_an_environment_s_methods_are_tools_too(attached):
    class Sums:
        def add(self, a: int, b: int) -> int:
            """Adds two numbers to the total.

            Args:
                a: The first.
                b: The second.
            """
            return self.total + a + b

        def reset(self, **_):
            self.total = 10
            return " go"

    trainer = trained(attached(CHATS, max_steps=1, **TOOL_USE | {"extras": {"environment_factory": Sums}}))
    first, second, *_ = (
        [trainer.processing_class.decode(output.prompt_token_ids) for output in turn]
        for turn in trainer.batches[0].turns
    )
    assert all(text.endswith(" go<eos>a:") for text in first) and all("t:17<eos>" in text for text in second)
    assert max(gaps(trainer)) <= 1e-4


def test_a_tool_s_result_that_overflows_the_engine_s_context_is_dropped(folder, tmp_path):
    with RecordingEngine(folder, device="cpu", max_model_len=20) as engine:
        trainer = new_trainer(engine, tmp_path, CHATS, **TOOL_USE | {"max_completion_length": 19})
        attach(trainer, engine)
        trained(trainer)
    lengths = [
        len(output.prompt_token_ids) + len(ids)
        for batch in trainer.batches
        for output, ids, own in zip(batch.turns[0], batch.ids, batch.completions, strict=True)
        if own[-1].get("tool_calls")
    ]
    assert max(lengths) == 20


def test_a_second_attach_replaces_the_engine(attached, engine, folder):
    trainer = attached(max_steps=1)
    callbacks = len(trainer.callback_handler.callbacks)
    with RecordingEngine(folder, device="cpu") as other:
        attach(trainer, other)
        trainer.train()
        assert len(other.turns) == 1 and engine.stats()["weight_updates"] == 0
    trainer.batches.clear()
    attach(trainer, engine)
    assert updates(trained(trainer)) == [(0, 1)]
    assert len(trainer.callback_handler.callbacks) == callbacks


def test_other_trainers_keep_their_own_generation(attached, engine, tmp_path):
    attached()
    other = new_trainer(engine, tmp_path, max_steps=1)
    other.train()
    assert [(len(batch.ids), batch.turns) for batch in other.batches] == [(8, [])]


@pytest.mark.parametrize("given", slow_except(["processor", "tokenizer"], "processor"))
def test_a_multimodal_wrapper_trains_on_text(tmp_path, given):
    processing_class = tokenizer = tiny_tokenizer([*TOKENS, "<image>"])
    model = tiny_wrapper("llava", vocab_size=len(tokenizer))
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if given == "processor":
        images = transformers.CLIPImageProcessorPil()
        processing_class = transformers.LlavaProcessor(images, tokenizer, 14, chat_template=PARTS_TEMPLATE)
    with RecordingEngine(tmp_path, device="cpu") as engine:
        trainer = new_trainer(engine, tmp_path, CHATS, model=model, extras={"processing_class": processing_class})
        attach(trainer, engine)
        trained(trainer)
    assert max(gaps(trainer)) <= 1e-4
