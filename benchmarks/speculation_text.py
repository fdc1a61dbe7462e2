"""Acceptance and speed of each drafter on real text, at temperature 1. It checks that no drafter changes a token."""

import argparse
import inspect
import json
import random
import textwrap
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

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
COUNTS = ("generated_tokens", "draft_tokens", "accepted_draft_tokens")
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
    params, limits = (
        rollout.SamplingParams(n=args.samples, max_tokens=args.tokens, seed=0),
        {"max_model_len": 1024, "max_num_seqs": args.samples},
    )
    with ExitStack() as stack:
        engines = {
            x: stack.enter_context(rollout.Engine(args.model, speculation=x, **limits)) for x in [None, *args.drafters]
        }
        for engine in engines.values():
            engine.generate(["Hello"], rollout.SamplingParams(max_tokens=1))
        for task in (sums, tool_use, code_edits):
            rng, totals, samples = random.Random(0), defaultdict(Counter), defaultdict(list)
            for chat in [[{"role": "user", "content": task(rng)}] for _ in range(args.prompts)]:
                for (
                    drafter,
                    engine,
                ) in engines.items():  # in turn, so that a drift in the machine's speed hits all alike
                    before, start = engine.stats(), time.perf_counter()
                    samples[drafter] += [sample.token_ids for sample in engine.generate([chat], params)[0].outputs]
                    totals[drafter].update(seconds=time.perf_counter() - start)
                    totals[drafter].update({name: engine.stats()[name] - before[name] for name in COUNTS})
            for drafter, total in totals.items():
                tokens, drafted, accepted = (total[name] for name in COUNTS)
                figures = {
                    "seconds": total["seconds"],
                    "speed": totals[None]["seconds"] / total["seconds"],
                    "acceptance": accepted / max(drafted, 1),
                    "tokens_a_step": tokens / (tokens - accepted),
                }
                case = {"task": task.__name__, "drafter": drafter, "same_tokens": samples[drafter] == samples[None]}
                print(json.dumps(case | {name: round(value, 2) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
