"""A tiny model that has learnt one conversation by heart: it reasons, calls a tool, and reports the result."""

import torch
from tokenizers import AddedToken

from ..byte_tokenizer import byte_tokenizer
from ..models import tiny_model

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<eos>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": NUMBERS}}}
QUESTION = [{"role": "user", "content": "3 + 4?"}]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "add", "arguments": {"a": 3, "b": 4}}}],
}
RESULT = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "It is 7 \N{CHECK MARK}."}]
THOUGHT = "Add them."


def chat_tokenizer(template=TEMPLATE, markers=("<think>", "</think>", "<tool_call>", "</tool_call>")):
    """As in Qwen's, the markers are tokens, but not special ones."""
    tokenizer = byte_tokenizer()
    special = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tokenizer.add_tokens([AddedToken(text, special=True) for text in special], special_tokens=True)
    tokenizer.add_tokens(list(markers))
    tokenizer.chat_template, tokenizer.bos_token = template, "<pad>"
    return tokenizer


def save_policy(folder):
    """Clients differ in whether they send the reasoning back, so it learns the second turn with and without it."""
    model, tokenizer = tiny_model("llama", initializer_range=0.05), chat_tokenizer()
    chats = [[*QUESTION, call, *RESULT] for call in (CALL | {"reasoning_content": THOUGHT}, CALL)]
    ids = [torch.tensor([tokenizer.apply_chat_template(chat, tools=[ADD], return_dict=False)]) for chat in chats]
    labels = [ids[0], ids[1].clone()]
    labels[1][0, : len(tokenizer.apply_chat_template(chats[1][:2], tools=[ADD], return_dict=False))] = -100
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
    loss = torch.inf
    while loss > 0.01:
        optimizer.zero_grad()
        loss = sum(model(row, labels=wanted).loss for row, wanted in zip(ids, labels, strict=True))
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
