"""The text that a chat template makes of one conversation."""

import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from infiniops_jax.text import sandbox
from infiniops_jax.text.control_tokens import ControlTokens
from infiniops_jax.text.messages import Message, fit_to_template, plain_messages, render_unfinished
from infiniops_jax.text.plain_data import PlainCopier, map_strings, strings_in
from infiniops_jax.text.template_budget import Budget, OverBudgetError


class TemplateSource(NamedTuple):
    """One chat template, with its file's name and the special tokens that it is given."""

    source: str
    filename: str
    special_tokens: Mapping[str, str]


class RenderedChat:
    """A conversation as its template renders it. `text` is the prompt.

    An error's message is a clause about the chat.
    """

    def __init__(
        self, template: TemplateSource, conversation: Sequence[Any], variables: Mapping[str, Any]
    ) -> None:
        copier = PlainCopier()
        self._messages = plain_messages(conversation, copier)
        given = {name: copier.copy(value, name) for name, value in variables.items()}
        _check_tools(given.get("tools"))
        self._template, self._size, self._continued = template, copier.size, _continued_field(given)
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not self._continued}
        self._variables = {**template.special_tokens, **defaults, **given}
        # A variable such as `eos_token` names a token. The caller's other variables are data.
        self._data = {name: value for name, value in given.items() if not name.endswith("_token")}

        if self._continued == "content" and self._messages[-1].get("content") is None:
            raise ValueError(
                "`continue_final_message` is set, and the final message has no text under 'content'"
            )
        with self._budget() as budget:
            self._messages = fit_to_template(self._messages, partial(self._render, budget, None))
            self.text = self._prompt(budget, None)

    def masked_text(self, control: ControlTokens) -> str:
        """A copy of `text` that spells only the control tokens that the template wrote."""
        data = "".join(strings_in([self._messages, self._data]))
        if not control.may_begin_in(data):
            return self.text
        in_text, unexplained = control.find_all(self.text), []
        with self._budget() as budget, suppress(ValueError):
            masked = self._prompt(budget, control.mask)
            if (own := control.find_all(masked)) == in_text:
                return self.text
            if control.lines_up(self.text, masked):
                return masked
            unexplained = list(Counter(in_text) - Counter(own))
        if spelled := unexplained or control.find_all(data):
            raise ValueError(
                f"it spells the special token {spelled[0]!r}, and the chat template changes it in a way "
                "that cannot be told from the template's own tokens"
            )
        return self.text

    @contextmanager
    def _budget(self) -> Iterator[Budget]:
        try:
            yield Budget(self._size, len(self._messages))
        except OverBudgetError as error:
            raise ValueError(f"the chat template in {self._template.filename} {error}") from None

    def _prompt(self, budget: Budget, mask: sandbox.Mask | None) -> str:
        render = partial(self._render, budget, mask)
        return (
            render_unfinished(self._messages, self._continued, render)
            if self._continued
            else render(self._messages)
        )

    def _render(self, budget: Budget, mask: sandbox.Mask | None, messages: list[Message]) -> str:
        data = {**self._data, "messages": messages}
        variables = self._variables | (map_strings(mask, data) if mask else data)
        try:
            return sandbox.render(self._template.source, variables, budget, mask)
        except OverBudgetError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refused it: {error!s:.1000}") from None


def _check_tools(tools: Any) -> None:
    is_list = isinstance(tools, list | tuple)
    if tools is not None and not (is_list and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"`tools` must be a list of JSON schemas, got {reprlib.repr(tools)}")


def _continued_field(variables: Mapping[str, Any]) -> str | None:
    if not (continued := variables.get("continue_final_message")):
        return None
    if variables.get("add_generation_prompt"):
        raise ValueError("`continue_final_message` and `add_generation_prompt` cannot both be set")
    return continued if isinstance(continued, str) else "content"
