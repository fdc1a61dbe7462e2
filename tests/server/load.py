"""Sends many requests from a process of its own: URL REQUESTS CONCURRENCY. It prints how many were answered rightly."""

import asyncio
import resource
import sys

import aiohttp


async def main(url, requests, concurrency):
    numbers = iter(range(requests))

    async def ask(session, number):
        prompt = [3 + number % 300, 3 + number // 300 % 300]
        body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        async with session.post(f"{url}/v1/completions", json=body | {"stream": number % 4 == 0}) as response:
            text = (await response.text()).replace(" ", "")
        return f'"prompt_token_ids":[{prompt[0]},{prompt[1]}]' in text and '"finish_reason":"length"' in text

    async def one_after_another(session):
        return sum([await ask(session, number) for number in numbers])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        print(sum(await asyncio.gather(*(one_after_another(session) for _ in range(concurrency)))))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
