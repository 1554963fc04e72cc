"""Many requests at once for a server, with clients that leave and bad requests among them."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support.servers import CHAT, COMPLETIONS

CLIENTS, NEW_TOKENS = 16, 12
PROMPTS = [f"{'A shared beginning. ' * (index % 4)}Number {index}" for index in range(24)]
BAD = [
    b"{",
    {"prompt": "a" * 600},
    {"prompt": ["a", [999]]},
    {"prompt": "a", "n": 999},
    {"prompt": "a", "x": 1},
]


class Traffic:
    """Seeded requests. Each good one must get the text that `llm` gives."""

    def __init__(self, endpoint, llm):
        self.endpoint, self.chats = endpoint, [[{"role": "user", "content": text}] for text in PROMPTS]
        self.texts = [result.text for result in llm.generate(PROMPTS, max_new_tokens=NEW_TOKENS)]
        self.replies = [result.text for result in llm.chat(self.chats, max_new_tokens=NEW_TOKENS)]

    def run(self, seeds):
        with ThreadPoolExecutor(CLIENTS) as clients:
            kinds = Counter(clients.map(self._request, map(random.Random, seeds)))
        self.endpoint.wait_until_idle()
        return kinds

    def _request(self, rng):
        kind = rng.choices([self._completion, self._chat, self._leaver, self._bad], [4, 3, 2, 1])[0]
        kind(rng, {"max_tokens": NEW_TOKENS, "stream": rng.random() < 0.5})
        return kind.__name__

    def _choices(self, path, body):
        status, answer = self.endpoint.call(path, body)
        assert status == 200, answer
        return [choice for part in (answer if body["stream"] else [answer]) for choice in part["choices"]]

    def _completion(self, rng, body):
        picks, n = rng.sample(range(len(PROMPTS)), rng.choice([1, 1, 2])), rng.choice([1, 1, 2])
        texts = [""] * (len(picks) * n)
        for choice in self._choices(COMPLETIONS, body | {"prompt": [PROMPTS[i] for i in picks], "n": n}):
            texts[choice["index"]] += choice["text"]
        assert texts == [self.texts[pick] for pick in picks for _ in range(n)]

    def _chat(self, rng, body):
        pick = rng.randrange(len(PROMPTS))
        choices = self._choices(CHAT, body | {"messages": self.chats[pick]})
        parts = [choice["delta" if body["stream"] else "message"].get("content", "") for choice in choices]
        assert "".join(parts) == self.replies[pick]

    def _leaver(self, rng, body):
        """It leaves within its body, right after it, or after the first event."""
        body |= {
            "prompt": f"{rng.random()} is new",
            "max_tokens": 400,
            "ignore_eos": True,
            "n": rng.choice([1, 3]),
        }
        arguments = (b"{", {"Content-Length": 9}) if rng.random() < 0.2 else (body,)
        with closing(self.endpoint.send(COMPLETIONS, *arguments)) as connection:
            if arguments[0] is body and body["stream"] and rng.random() < 0.7:
                assert connection.getresponse().readline().startswith(b"data: ")

    def _bad(self, rng, _):
        assert self.endpoint.call(COMPLETIONS, rng.choice(BAD))[0] == 400
