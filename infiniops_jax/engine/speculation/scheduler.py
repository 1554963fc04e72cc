"""Plans steps in which a row makes a number of tokens that only the device knows.

A row's `stored` and `length` count one token for each unread step, so they are lower bounds. With its
`pending_drafts` they are upper bounds, and its pages cover those.
"""

import math
from collections.abc import Sequence

from infiniops_jax.engine.draft_plan import DraftPlan
from infiniops_jax.engine.pool import PagePool, pages_for
from infiniops_jax.engine.request import Call
from infiniops_jax.engine.scheduler import Scheduler, Step, Totals
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.speculation.catch_up import CatchUpPlanner
from infiniops_jax.engine.speculation.drafter import Drafter
from infiniops_jax.engine.speculation.ngram import NgramDrafter
from infiniops_jax.engine.speculation.policy import AdaptivePolicy, FixedPolicy, StepCosts
from infiniops_jax.engine.speculation.state import NOT_DRAFTED
from infiniops_jax.engine.waiting import Progress

# A probe makes a draft model catch up, so only these rows take part.
_PROBED_ROWS = 4


class SpeculativeScheduler(Scheduler):
    """Its decode steps verify drafts. A step that reads a prompt gives the other rows one token each."""

    def __init__(
        self,
        drafter: Drafter,
        costs: StepCosts | None,
        pool: PagePool,
        limits: Limits,
        prefix_caching: bool,
        totals: Totals,
    ) -> None:
        """Without `costs`, it always drafts the full count."""
        super().__init__(pool, limits, prefix_caching, totals)
        self._lookahead, self._is_adaptive = drafter.lookahead, costs is not None
        self._ngrams = drafter if isinstance(drafter, NgramDrafter) and costs else None
        self._policy = FixedPolicy(limits.max_drafts)
        if costs:
            self._policy = AdaptivePolicy(limits.max_drafts, costs, probes=not self._ngrams)
        self._catch_ups = CatchUpPlanner(limits) if drafter.catches_up else None
        self._free_slots = list(reversed(range(limits.max_rows)))
        self._started = 0  # The rows that have started since the last step was planned.
        self._within_prompt: Progress | None = None
        self._has_read_prompts = False  # In the last step.

    def add(self, call: Call) -> None:
        if not (self.running or self.waiting):  # So a lone call's steps do not depend on earlier calls.
            self._policy.reset()
        super().add(call)

    def plan(self) -> Step | None:
        # Steps past the true end would hold up the last tokens, and the next call.
        if len(self._unrecorded) > 1 and self._may_have_ended():
            return None
        return super().plan()

    def _may_have_ended(self) -> bool:
        rows = self.running
        return all(p.length + p.pending_drafts >= p.request.max_length for p in rows) and not self.waiting

    def forms_of(self, kind: StepKind, all_of_them: bool) -> list[StepKind]:
        if kind.shape.tokens:
            forms, missed = [kind], kind.shape
        else:
            counts = self._policy.possible_counts(kind.shape.rows) + [0] * (all_of_them or self._is_adaptive)
            forms = [kind._replace(drafts=count) for count in counts]
            missed = self._limits.shape(1, 2, 0)._replace(table_width=kind.shape.table_width)  # By a probe.
        return [*forms, StepKind(missed, samples=False, is_catch_up=True)] if self._catch_ups else forms

    def _fill_step(self) -> list[int]:
        decoding = len(self.running) - (self._within_prompt is not None)
        if decoding and self._has_read_prompts and not self._is_adaptive:
            return [1] * decoding  # Or a long queue of prompts would keep these rows from drafting.
        return super()._fill_step()

    def _next_step(self, counts: list[int]) -> Step:
        continuing = len(counts) - self._started
        decoding = min(continuing, len(self.running) - self._started - (self._within_prompt is not None))
        before, self._started = self._last_decode, 0
        step = self._repeated() if self._repeatable else self._new_step(counts, decoding == len(counts))
        if len(step.rows) == len(self.running):
            self._within_prompt = None if step.new_tokens == len(step.rows) else step.rows[-1]
        self._has_read_prompts = bool(step.shape.tokens)

        drafts, may_draft = (0, []) if step.shape.tokens else self._choose_drafts(step)
        catch_ups = self._catch_ups.plan(step, may_draft, self.longest) if self._catch_ups else []
        for progress, drafts_too in zip(step.rows, may_draft, strict=False):
            progress.pending_drafts += drafts * drafts_too
        is_same = before and before.kind.drafts == drafts and before.draft_plan.may_draft == may_draft
        return step._replace(
            kind=step.kind._replace(drafts=drafts),
            repeats=step.repeats and bool(is_same),
            draft_plan=DraftPlan(decoding, continuing, may_draft, catch_ups, self._may_have_ended()),
        )

    def _choose_drafts(self, step: Step) -> tuple[int, list[bool]]:
        drafts, is_probe = self._policy.choose(step.shape.rows)
        if not drafts or any(progress.request.needs_plain_steps for progress in step.rows):
            return 0, []
        may_draft = [progress.request.grammar is None for progress in step.rows]
        if is_probe and self._catch_ups:
            for index in [index for index, may in enumerate(may_draft) if may][_PROBED_ROWS:]:
                may_draft[index] = False
        return (drafts, may_draft) if any(may_draft) else (0, [])

    def _take_results(self, step: Step, tokens: Sequence[int], logprobs: Sequence[float]) -> list[Progress]:
        if not (drafts := step.kind.drafts):
            updated = super()._take_results(step, tokens, logprobs)
            if self._ngrams and updated and self._policy.possible_counts(len(step.rows)):
                row = updated[len(updated[0].request.tokens) % len(updated)]  # They take turns.
                self._policy.observe(1, [self._ngrams.would_have_held(row.request.tokens)])
            return updated
        updated, outcomes = [], []
        for index, (progress, may_draft) in enumerate(zip(step.rows, step.draft_plan.may_draft, strict=True)):
            places = slice(index * (1 + drafts), (index + 1) * (1 + drafts))
            chain = [token for token in tokens[places] if token >= 0]
            if may_draft:
                self._advance(progress, drafts, len(chain) - 1)
            if any(map(math.isnan, logprobs[places])):
                self._start_again_plainly(progress)
            elif not (progress.is_abandoned or progress.request.finish_reason):
                was_drafted = tokens[places.start + 1] != NOT_DRAFTED
                self._add_chain(progress, chain, logprobs[places], drafts * was_drafted)
                updated.append(progress)
                outcomes += [len(chain) - 1] * may_draft
        if outcomes:
            self._policy.observe(drafts, outcomes)
        return updated

    def _advance(self, progress: Progress, drafts: int, accepted: int) -> None:
        gained = min(accepted, progress.request.max_length - progress.length)
        progress.stored += gained
        progress.length += gained
        progress.pending_drafts -= drafts

    def _add_chain(
        self, progress: Progress, chain: list[int], logprobs: Sequence[float], drafts: int
    ) -> None:
        request = progress.request
        room = request.max_length - len(request.tokens)
        added = len(self._add_tokens((progress, *pair) for pair in zip(chain, logprobs, strict=False)))
        verified, accepted = min(drafts, room if added == len(chain) else added), min(len(chain) - 1, added)
        for counts in (request, self._totals):
            counts.draft_tokens += verified
            counts.accepted_tokens += accepted

    def _start_again_plainly(self, progress: Progress) -> None:
        """A draft's NaN reaches the tokens before it in its step. Plain steps show whose fault it is."""
        if progress.shares_pages:
            self._quarantine(progress)
        progress.request.needs_plain_steps = True
        if not (progress.is_abandoned or progress.request.finish_reason):
            self._start_again(progress)

    def _admit(self) -> bool:
        if not super()._admit():
            return False
        progress = self.running[-1]
        progress.slot, progress.draft_lag = self._free_slots.pop(), progress.stored
        self._started += 1
        return True

    def _release(self, progress: Progress) -> None:
        if self._catch_ups:
            self._catch_ups.note_seen(progress, progress.stored - progress.draft_lag)
        self._free_slots.append(progress.slot)
        if progress is self._within_prompt:
            self._within_prompt = None
        super()._release(progress)

    def _short_of_pages(self) -> list[Progress]:
        reach, size, drafts = self._limits.table_reach(self.longest), self._page_size, self._limits.max_drafts
        return [
            progress
            for progress in self.running
            if min(most := progress.length + progress.pending_drafts, progress.request.max_length) + drafts
            > len(progress.pages) * size
            or (most > reach and _most_stored(progress) > reach)
        ]

    def _lacking(self, progress: Progress, length: int) -> int:
        # A row that has reached its limit on the device runs on in place until the host sees that.
        length = min(max(length, progress.length + progress.pending_drafts), progress.request.max_length)
        return max(0, pages_for(length + self._limits.max_drafts, self._page_size) - len(progress.pages))

    def _extend(self, progress: Progress, length: int) -> None:
        held = len(progress.pages)
        super()._extend(progress, length)
        self.longest = max(self.longest, _most_stored(progress))
        if self._catch_ups:
            self._catch_ups.note_blank(progress.pages[held:])


def _most_stored(progress: Progress) -> int:
    """After its next step, without that step's drafts."""
    return min(progress.length + progress.pending_drafts, progress.request.max_length - 1)
