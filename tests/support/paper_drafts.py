"""The paper device for an engine that speculates. It checks every key that a target or a draft reads."""

import zlib
from collections import deque
from functools import partial
from types import SimpleNamespace

from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.speculation.inputs import VerifyInputs, lay_out, lay_out_catch_up
from infiniops_jax.engine.speculation.policy import PassCost, StepCosts
from infiniops_jax.engine.speculation.scheduler import SpeculativeScheduler
from support.paper_device import NO_OVERFLOW, VOCABULARY, _key, _pick

DRAFTERS = {
    "ngram": SimpleNamespace(lookahead=0, catches_up=False),
    "draft_model": SimpleNamespace(lookahead=0, catches_up=True),
    "eagle": SimpleNamespace(lookahead=1, catches_up=False),
}
# A draft pass costs a twentieth of a step, and a step's time bends at 24 tokens.
COSTS = StepCosts(0, PassCost(1, 1 / 24), PassCost(0.05, 0.05 / 24))


class PaperDrafts:
    """A draft model's key is the target's. An EAGLE head's is the target's next one, which has the token."""

    overflow = NO_OVERFLOW

    def __init__(self, limits, method, is_right):
        """`is_right` takes a checksum of a draft's context."""
        self.limits, self.method, self.is_right = limits, method, is_right
        self.steps, self.expected, self.pool_pages, self.caught_up = [], [], 0, 0
        self.free_cache()

    def free_cache(self):
        self.keys, self.draft_keys, self.slots, self.inputs, self.reports = {}, {}, {}, None, deque()

    def has_compiled(self, kind, pool_pages):
        return False

    def expect(self, kinds, pool_pages):
        self.expected.append(kinds)

    def read(self):
        return self.reports.popleft()

    def launch(self, step, pool_pages):
        self.steps.append(step)
        self.pool_pages, self.written = pool_pages, set()
        for launch in step.draft_plan.catch_ups:
            self._catch_up(lay_out_catch_up(launch), launch.kind.shape)
        inputs = self.inputs if step.repeats else lay_out(step)
        self.inputs, results = inputs, []
        chunks = iter(() if isinstance(inputs, VerifyInputs) else inputs.tokens.tolist())
        for row, slot in enumerate(inputs.slots[: len(step.rows)].tolist()):
            self.table = inputs.block_table[row].tolist()
            self.own_pages = len(step.rows[row].pages)
            seed = int(inputs.sampling.seeds[row, 0]) if inputs.sampling else 0
            if isinstance(inputs, VerifyInputs):
                start, made = self._verify(slot, seed, step.kind.drafts, inputs.may_draft[row])
            else:
                tokens = [next(chunks) for _ in range(inputs.counts[row])]
                start, made = self._read(slot, seed, tokens, int(inputs.starts[row]))
            kept = [token for token, _ in made if token >= 0]
            self.slots[slot] = kept[-1], min(start + len(kept), int(inputs.last_positions[row]))
            results += made
        self.reports.append(tuple(zip(*results, strict=True)))

    def _place(self, position):
        page, offset = divmod(position, self.limits.page_size)
        assert page < self.own_pages
        assert self.table[page] < self.pool_pages
        return self.table[page], offset

    def _stored(self, length):
        return [self.keys[self._place(position)] for position in range(length)]

    def _store(self, keys, token, has_state=True):
        place = self._place(len(keys))
        assert place not in self.written
        self.written.add(place)
        self.keys[place] = _key(keys[-1] if keys else 0, token, len(keys))
        if self.method == "eagle" and has_state:
            self.draft_keys[self._place(len(keys) - 1)] = self.keys[place]
        keys.append(self.keys[place])

    def _read(self, slot, seed, tokens, start):
        keys = self._stored(self.slots[slot][1] if start < 0 else start)
        for index, token in enumerate(tokens):
            self._store(keys, self.slots[slot][0] if token < 0 else token, has_state=index > 0 or start < 0)
        return len(keys) - 1, [_pick(keys, seed)]

    def _verify(self, slot, seed, drafts, may_draft):
        token, length = self.slots[slot]
        keys, made, holds = self._stored(length), [], True
        if may_draft and self.method != "ngram":
            seen = [self.draft_keys.get(self._place(position)) for position in range(length - 1)]
            assert seen == (keys[1:] if self.method == "eagle" else keys[:-1])
        for place in range(1 + drafts):
            self._store(keys, token)
            own, logprob = _pick(keys, seed)
            made.append((own if holds else -1 if may_draft else -2, logprob))
            token = own if may_draft and self.is_right(zlib.crc32(repr(keys).encode())) else own + 1
            holds, token = holds and token == own, token % VOCABULARY
            if may_draft and self.method == "draft_model" and place < drafts:
                for position in range(len(keys) - (1 if place else 2), len(keys)):
                    self.draft_keys[self._place(position)] = keys[position]
        return length, made

    def _catch_up(self, inputs, shape):
        assert inputs.counts.sum() <= shape.tokens <= self.limits.max_tokens
        for slot, distance, count, table in zip(*(each.tolist() for each in inputs), strict=True):
            self.table, self.own_pages = table, len(table)
            start = max(self.slots[slot][1] - distance, 0) if count else 0
            for position in range(start + count):
                place = self._place(position)
                if position >= start:
                    self.draft_keys[place] = self.keys.get(place)
                assert self.draft_keys[place] == self.keys.get(place)
            self.caught_up += count


def paper_drafting_engine(
    method, pages, is_right, adaptive=False, least_pages=None, prefix_caching=True, **changes
):
    sizes = {"page_size": 4, "max_rows": 8, "max_tokens": 64, "least_tokens": 4, "steps_in_flight": 3}
    limits = Limits(**sizes | {"max_drafts": 3} | changes, least_pool_tokens=0)
    scheduler = partial(SpeculativeScheduler, DRAFTERS[method], COSTS if adaptive else None)
    least, most = ((least_pages or pages) + limits.spare_pages), pages + limits.spare_pages
    return Engine(PaperDrafts(limits, method, is_right), limits, least, most, prefix_caching, scheduler)
