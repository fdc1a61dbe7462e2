"""For `--train.agent_func_path`: two turns, of which the second ends at a stop string. Digits are rewarded."""

import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor
from vllm import SamplingParams


class TwoTurns(AgentInstanceBase):
    def __init__(self):
        self.turns = 0

    async def step(self, states, **_):
        self.turns += 1
        text = states["action_text"]
        return {
            "rewards": torch.tensor(sum(map(str.isdigit, text)) / max(len(text), 1)),
            "environment_feedback": "?",
            "done": self.turns == 2,
            "sampling_params": SamplingParams(stop=list("0123456789"), logprobs=1, temperature=0.8),
            "extra_logs": {"turns": self.turns, "stop_in_text": float(self.turns == 2 and text[-1:].isdigit())},
        }


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(TwoTurns)

    async def execute(self, prompt, label, sampling_params, *args, **kwargs):
        sampling_params.stop = list("abcdefgh")
        # OpenRLHF's 1 bars the end token at first, unknown to its trainer. In turns this short, that shows as a gap.
        sampling_params.min_tokens = 0
        return await super().execute(prompt, label, sampling_params, *args, **kwargs)
