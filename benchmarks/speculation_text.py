"""Acceptance and speed of each drafter on real text, at temperature 1. It checks that no drafter changes a token."""

import argparse
import inspect
import json
import random
import textwrap
import time

import rollout

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = [
    {"name": "get_weather", "description": "The weather in a city", "parameters": {"city": "string", "unit": "string"}},
    {
        "name": "convert_currency",
        "description": "Converts money",
        "parameters": {"amount": "number", "source": "string", "target": "string"},
    },
]
CITIES = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Perth"]


def sums(rng: random.Random) -> str:
    a, b, c = (rng.randint(11, 499) for _ in range(3))
    return f"A shop sells {a} apples, {b} pears and {c} plums. How many is that in all? Think step by step."


def tool_use(rng: random.Random) -> str:
    first, second = rng.sample(CITIES, 2)
    return (
        f"You can call these tools:\n{json.dumps(TOOLS)}\nAnswer only with calls, as "
        '<tool_call>[{"name": "get_weather", "arguments": {"city": "Paris", "unit": "celsius"}}]</tool_call>\n'
        f"What is the weather in {first} and in {second}, and what are {rng.randint(10, 900)} dollars in euros?"
    )


def code_edits(rng: random.Random) -> str:
    source = inspect.getsource(rng.choice([textwrap.indent, textwrap.shorten, textwrap.wrap, textwrap.fill]))
    return f"Rename the argument `text` to `passage` and give the whole function back.\n```python\n{source}```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--drafters", nargs="*", default=["ngram", DRAFT_MODEL])
    parser.add_argument("--prompts", type=int, default=3, help="each is a call of its own, as at the end of a step")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    params, plain = rollout.SamplingParams(n=args.samples, max_tokens=args.tokens, seed=0), {}
    for drafter in [None, *args.drafters]:
        with rollout.Engine(args.model, speculation=drafter, max_model_len=1024, max_num_seqs=args.samples) as engine:
            engine.generate(["Hello"], rollout.SamplingParams(max_tokens=2))
            for task in (sums, tool_use, code_edits):
                rng, before, start = random.Random(0), engine.stats(), time.perf_counter()
                chats = [[{"role": "user", "content": task(rng)}] for _ in range(args.prompts)]
                samples = [x.token_ids for chat in chats for x in engine.generate([chat], params)[0].outputs]
                seconds, after = time.perf_counter() - start, engine.stats()
                drafted, accepted = (after[name] - before[name] for name in ("draft_tokens", "accepted_draft_tokens"))
                tokens, (expected, plain_seconds) = sum(map(len, samples)), plain.setdefault(task, (samples, seconds))
                figures = {
                    "seconds": seconds,
                    "speed": plain_seconds / seconds,
                    "acceptance": accepted / max(drafted, 1),
                    "tokens_a_step": tokens / (tokens - accepted),
                }
                case = {"task": task.__name__, "drafter": drafter, "tokens": tokens, "same_tokens": samples == expected}
                print(json.dumps(case | {name: round(value, 2) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
