"""Stream an answer from `riffle8 serve MODEL`, which must be running on this machine."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="as it was given to riffle8 serve")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--question", default="What is the capital of France?")
options = parser.parse_args()

client = OpenAI(base_url=f"http://127.0.0.1:{options.port}/v1", api_key="unused")
messages = [{"role": "user", "content": options.question}]
for chunk in client.chat.completions.create(
    model=options.model, messages=messages, max_tokens=30, temperature=0, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
