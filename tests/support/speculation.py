"""Configs for each method of speculation, and a view of the drafts that an engine makes."""

import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import write_checkpoint
from support.drafts import FORMS, write_head

METHODS = "ngram", "draft_model", "eagle", "eagle3"


def config_for(method, target, dtype="float32", **keys):
    """With a fixed count. `method` may be a form of `write_head`'s. A draft model is a noisy copy."""
    folder, config = target.parent / f"draft-{method}", {"adaptive": False, **keys}
    if method == "ngram":
        return {"method": method, "prompt_lookup_min": 1, "prompt_lookup_max": 3} | config
    if method != "draft_model":
        return {"method": FORMS[method], "model": write_head(folder, target, method, dtype)} | config
    write_checkpoint(folder, dtype)
    rng, tensors = np.random.default_rng(1), load_file(target / "model.safetensors")
    noisy = {name: (x * rng.normal(1, 0.1, x.shape)).astype(dtype) for name, x in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    (folder / "config.json").write_text((target / "config.json").read_text())
    return {"method": method, "model": folder} | config


def watch_drafts(llm, monkeypatch):
    """A list that gets (request, its length, drafts) for each row of the steps that use the sampler."""
    seen, runner = [], llm._runner
    launch = runner.launch

    def watched(step, pages):
        launch(step, pages)
        if step.kind.drafts:
            rows = runner._logits[1]
            for row, position, drafts in zip(
                step.rows, rows.positions.tolist(), rows.drafts.tolist(), strict=False
            ):
                if position < row.request.max_length - 1:
                    seen.append((row.request, position + 1, drafts))

    monkeypatch.setattr(runner, "launch", watched)
    return seen


def counts_of(results):
    return [(result.draft_tokens, result.accepted_tokens) for result in results]


def expected_counts(prompt, new_tokens, drafts_after):
    """For a request that drafts in every step. `drafts_after` takes all its tokens so far."""
    made, drafted, accepted = 1, 0, 0
    while made < len(new_tokens):
        drafts = drafts_after([*prompt, *new_tokens[:made]])[: len(new_tokens) - made]
        held = next((i for i, draft in enumerate(drafts) if draft != new_tokens[made + i]), len(drafts))
        made, drafted, accepted = made + held + 1, drafted + len(drafts), accepted + held
    return drafted, accepted
