"""One turn through verifiers' training client. It takes the server's URL and the model's folder."""

import asyncio
import json
import sys

from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig


async def main(url, folder):
    client = TrainClient(TrainClientConfig(base_url=f"{url}/v1", api_key_var="POLICY_KEY"))
    body = {"model": folder, "messages": [{"role": "user", "content": "3 + 4?"}]}
    response = await client.get_response(ChatDialect(), body, SamplingConfig(max_tokens=8, seed=0))
    await client.close()
    fields = ("prompt_ids", "completion_ids", "completion_logprobs")
    print(json.dumps({name: getattr(response.tokens, name) for name in fields}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
