"""Loading by name, from a mock hub on loopback and from the cache that it leaves."""

import time

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.llama import LLM
from infiniops_jax.models.families import read_model
from support.checkpoints import END, edit_json, shard
from support.command_line import assert_one_error_line
from support.hub import NAME, MockHub, closed_port, write_cache

GENERATION, TEMPLATE, TOKEN_MAP = "generation_config.json", "chat_template.jinja", "special_tokens_map.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OPTIONAL = GENERATION, "tokenizer.json", "tokenizer_config.json", TEMPLATE, TOOL_TEMPLATE, TOKEN_MAP
GATED = {"X-Error-Code": "GatedRepo"}
REFUSALS = {
    "429": (429, {}),
    "503": (503, {}),
    "hangs up": (None, {}),
    "portal": (200, {}),
    "gated": (403, GATED),
}


def point_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    path = "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + path)


@pytest.fixture(scope="module")
def _own_client():
    """The hub's client reads the proxy variables when it is made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield
    huggingface_hub.close_session()


@pytest.fixture
def hub(_own_client, tmp_path, monkeypatch):
    """`hub.waits` has the pauses that the client would have made between its retries."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("IMPLICIT_TOKEN", "TELEMETRY", "XET"):
        monkeypatch.setattr(constants, f"HF_HUB_DISABLE_{name}", True)
    with MockHub() as hub:
        hub.waits = []
        monkeypatch.setattr(time, "sleep", hub.waits.append)
        point_at(hub.server_port, monkeypatch)
        yield hub


@pytest.fixture
def lose_hub(hub, monkeypatch):
    with closed_port() as port:

        def lose(how="offline"):
            hub.requests.clear()
            hub.refuse = lambda *_: REFUSALS.get(how)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
            if how == "unreachable":
                point_at(port, monkeypatch)

        yield lose


def read(model=NAME, revision=None):
    """The end tokens, and the text of each optional file, once the weights have been found too."""
    files = ModelFiles(model, revision)
    end_tokens, texts = read_model(files).metadata.end_tokens, [files.text(name) for name in OPTIONAL]
    Safetensors(files)
    return end_tokens, texts


@pytest.mark.parametrize("how", ["offline", "unreachable", *REFUSALS])
@pytest.mark.parametrize("mirror_status", [None, 403, 404])
def test_what_loaded_once_loads_at_once_without_the_hub(hub, lose_hub, checkpoint, mirror_status, how):
    shard(checkpoint)
    hub.push(checkpoint)
    hub.mirror_status = mirror_status
    assert read() == read(checkpoint)
    lose_hub(how)
    assert read() == read(checkpoint)
    assert len(hub.requests) <= (how != "offline")
    assert not hub.waits


def test_a_cached_model_costs_one_request(hub, checkpoint):
    hub.push(checkpoint)
    read()
    hub.requests.clear()
    assert read()[0] == {END}
    assert len(hub.requests) == 1


@pytest.mark.parametrize("filename", ["config.json", GENERATION])
def test_a_download_outlasts_a_short_rate_limit(hub, checkpoint, filename):
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    hub.push(checkpoint)
    hub.refuse = lambda _, path: (429, {}) if path.endswith(f"/{filename}") and not hub.waits else None
    assert read()[0] == {7}


@pytest.mark.parametrize(
    ("method", "status", "headers"), [("HEAD", 429, {}), ("HEAD", 403, GATED), ("GET", 403, {})]
)
def test_a_file_that_the_hub_withholds_is_not_absent(hub, checkpoint, method, status, headers):
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    hub.push(checkpoint)
    hub.refuse = lambda verb, path: (status, headers) if verb == method and GENERATION in path else None
    with pytest.raises(OSError, match=GENERATION):
        read()


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("first_gated", ["config.json", "model.safetensors"])
def test_a_gated_model_says_what_to_do(hub, checkpoint, status, first_gated):
    hub.push(checkpoint)
    hub.refuse = lambda _, path: (status, GATED) if path.endswith(f"/{first_gated}") else None
    with pytest.raises(PermissionError, match=f"is gated.* http://127.0.0.1:.*/{NAME}.*`hf auth login`"):
        read()


def test_a_refusal_with_no_reason_is_not_called_a_missing_file(hub):
    hub.refuse = lambda *_: (403, {})
    with pytest.raises(PermissionError, match=r"refused .*HTTP 403.* gated.*`hf auth login`"):
        read()


def test_a_revision_is_a_branch_or_a_commit(hub, lose_hub, checkpoint):
    commits = {}
    for branch, token in (("v1", 7), ("main", 8)):
        edit_json(checkpoint / GENERATION, eos_token_id=token)
        commits[branch] = hub.push(checkpoint, branch)
    for _ in ("online", "offline"):
        assert [read(NAME, revision)[0] for revision in ("v1", None, commits["v1"])] == [{7}, {8}, {7}]
        lose_hub()
    with pytest.raises(FileNotFoundError, match=r"Cannot reach .* at revision 'v2' is not in the cache"):
        read(NAME, "v2")


@pytest.mark.parametrize("mirror_status", [None, 404])
def test_a_revision_that_does_not_exist_is_named(hub, checkpoint, mirror_status):
    hub.push(checkpoint)
    hub.mirror_status = mirror_status
    read()
    with pytest.raises(FileNotFoundError, match="revision 'v9'"):
        read(NAME, "v9")


def test_a_bad_revision_is_refused(hub, checkpoint):
    with pytest.raises(ValueError, match=r"`revision` .* is a folder"):
        ModelFiles(checkpoint, "main")
    for revision in ("", 3):
        with pytest.raises(ValueError, match=f"`revision` must be .* got {revision!r}"):
            ModelFiles(NAME, revision)


def test_a_push_during_a_load_waits_for_the_next(hub, checkpoint):
    hub.push(checkpoint)
    files = ModelFiles(NAME)
    files.require("config.json")
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    hub.push(checkpoint)
    assert read_model(files).metadata.end_tokens == {END}
    assert read()[0] == {7}


@pytest.mark.parametrize("how", ["offline", "unreachable", "429"])
@pytest.mark.parametrize("unfetched", [GENERATION, "tokenizer.json", "tokenizer_config.json", TEMPLATE])
def test_a_file_that_was_never_fetched_is_not_taken_as_absent(hub, lose_hub, checkpoint, unfetched, how):
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    (checkpoint / TEMPLATE).write_text("{{ messages }}")
    hub.push(checkpoint)
    for filename in {path.name for path in checkpoint.iterdir()} - {unfetched}:
        hf_hub_download(NAME, filename)
    lose_hub(how)
    with pytest.raises(OSError, match=f"{unfetched} of '{NAME}' is not in the cache"):
        LLM(NAME).chat([{"role": "user", "content": "Hi"}], max_new_tokens=1)
    assert not hub.waits


def test_a_template_that_was_never_fetched_stops_only_chats(hub, lose_hub, checkpoint):
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    hub.push(checkpoint)
    fill_file_by_file(checkpoint, None)
    lose_hub()
    llm = LLM(NAME)
    assert len(llm.generate("Hi", max_new_tokens=1)[0].token_ids) == 1
    with pytest.raises(OSError, match=f"{TEMPLATE} of '{NAME}' is not in the cache"):
        llm.chat([{"role": "user", "content": "Hi"}])


def test_the_command_does_not_take_an_unfetched_template_for_none(hub, lose_hub, checkpoint, cli, tmp_path):
    edit_json(checkpoint / GENERATION, eos_token_id=7)
    edit_json(checkpoint / "tokenizer_config.json", chat_template=...)
    hub.push(checkpoint)
    fill_file_by_file(checkpoint, None)
    lose_hub()
    command = "generate", "--model", NAME, "--max-new-tokens", 1
    assert_one_error_line(*cli(*command, "--prompt", "Hi"), f"{TEMPLATE} of '{NAME}' is not in the cache")
    code, _, err = cli(*command, "--prompt", "Hi", "--no-chat-template")
    assert code == 0, err
    (ids := tmp_path / "ids.jsonl").write_text('{"token_ids": [1, 2]}')
    assert cli(*command, "--prompts-file", ids)[0] == 0


def test_special_tokens_that_only_an_unfetched_map_could_name_are_not_guessed(hub, lose_hub, checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", bos_token=...)
    hub.push(checkpoint)
    for filename in ("config.json", "tokenizer_config.json"):
        hf_hub_download(NAME, filename)
    lose_hub()
    with pytest.raises(OSError, match=f"{TOKEN_MAP} of '{NAME}' is not in the cache"):
        ModelFiles(NAME).find(TOKEN_MAP)


def fill_as_transformers(checkpoint, cache):
    """It asks for these by name, so the cache has marks for those that are absent."""
    for filename in {*OPTIONAL, "model.safetensors", *(path.name for path in checkpoint.iterdir())}:
        if filename != TOOL_TEMPLATE:
            try:
                hf_hub_download(NAME, filename)
            except huggingface_hub.errors.EntryNotFoundError:
                continue


def fill_with_a_listing(checkpoint, cache):
    snapshot_download(NAME)


def fill_with_no_listing(checkpoint, cache):
    write_cache(cache, checkpoint)


def fill_file_by_file(checkpoint, cache):
    for path in checkpoint.iterdir():
        hf_hub_download(NAME, path.name)


@pytest.mark.parametrize(
    "fill", [fill_as_transformers, fill_with_a_listing, fill_with_no_listing, fill_file_by_file]
)
def test_a_complete_cache_that_another_tool_filled_loads(hub, lose_hub, checkpoint, tmp_path, fill):
    shard(checkpoint)
    if fill is fill_file_by_file:  # Nothing could show that these are absent.
        edit_json(checkpoint / GENERATION, eos_token_id=7)
        (checkpoint / TEMPLATE).write_text("{{ messages }}")
    hub.push(checkpoint)
    fill(checkpoint, tmp_path / "cache")
    lose_hub("429")
    assert read() == read(checkpoint)
    assert not hub.waits


@pytest.mark.parametrize("left_out", [GENERATION, TOOL_TEMPLATE, TOKEN_MAP])
def test_a_listing_shows_what_a_download_left_out(hub, lose_hub, checkpoint, left_out):
    (checkpoint / left_out).parent.mkdir(exist_ok=True)
    (checkpoint / left_out).write_text("{}")
    (checkpoint / ".gitattributes").touch()
    hub.push(checkpoint)
    snapshot_download(NAME, ignore_patterns=left_out)
    lose_hub()
    with pytest.raises(OSError, match=f"{left_out} of '{NAME}' is not in the cache"):
        read()


@pytest.mark.parametrize("filename", ["part-1.safetensors", "model.safetensors.index.json"])
def test_weights_that_are_not_in_the_cache_are_named(hub, lose_hub, checkpoint, filename):
    shard(checkpoint)
    hub.push(checkpoint)
    read()
    path = ModelFiles(NAME).require(filename)
    path.rename(path.with_name(".gitattributes"))  # As if a download of the whole had been interrupted.
    lose_hub()
    with pytest.raises(OSError, match=f"Cannot reach .* {filename} of '{NAME}' is not in the cache"):
        read()


def test_an_empty_cache_and_no_hub_fail_at_once(hub, lose_hub):
    lose_hub("unreachable")
    with pytest.raises(FileNotFoundError, match=r"Cannot reach http://127.0.0.1.* is not in the cache"):
        read()
    assert not hub.waits


def test_a_saved_config_names_its_code_by_the_repository(hub, checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", auto_map={"AutoConfig": "own.Config"})
    hub.push(checkpoint)
    LLM(NAME).save_pretrained(tmp_path / "saved")
    with ModelFiles(tmp_path / "saved").settings("config.json") as config:
        assert config["auto_map"] == {"AutoConfig": f"{NAME}--own.Config"}
