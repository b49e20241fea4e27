"""Files from the Hugging Face Hub. What is in its cache is used without asking the network."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from unifreeze._checkpoint._weights import ADAPTER_CONFIG, adapter_error, shard_names
from unifreeze._errors import CheckpointError, UnifreezeError, listing, warn
from unifreeze._machine import home

Judge = Callable[[Path], object]  # gets a model's config.json before its weights are downloaded


def fetch_weights(repo: str, names: Sequence[str], revision: str | None, judge: Judge) -> Path:
    """Gets the first of these files that a model has, and its shards. Its folder is its commit."""
    try:
        path = _first_cached(repo, names, revision)
        try:
            path = path or _download_weights(repo, names, revision, judge)
        except errors.LocalEntryNotFoundError:
            path = None if revision else _earlier_main(repo, names)
            if path is None:
                raise
        for name in shard_names(path) if path.suffix == ".json" else ():
            if not (path.parent / name).is_file():
                hub.hf_hub_download(repo, name, revision=path.parent.name)
    except UnifreezeError:
        raise
    except errors.RevisionNotFoundError:
        raise CheckpointError(_no_revision(repo, revision)) from None
    except Exception as error:  # each version of the client has other HTTP errors
        raise CheckpointError(_explain(repo, error) + _on_offer(repo, names)) from None
    if not revision:
        _remember_main(repo, path.parent.name)
    return path


def fetch_beside(repo: str, name: str, commit: str) -> Path | None:
    """Gets a small file beside the weights, such as a config. None if the model has none.

    `hf download` leaves no mark for a file that a model lacks. So if the hub cannot be reached, the
    cached list of the model's files decides, and without such a list, the cache is taken as whole.
    """
    if hub.try_to_load_from_cache(repo, name, revision=commit) is not None:
        return _cached(repo, name, commit)  # it is there, or known not to exist
    listed = _cached_listing(repo, commit)
    if listed is not None and name not in listed:
        return None
    try:
        return _download(repo, name, commit)
    except Exception as error:
        if not isinstance(error, errors.LocalEntryNotFoundError) or _status(error):
            raise CheckpointError(_explain(repo, error)) from None
    if listed is None:
        return None
    raise CheckpointError(
        f'The {name} of "{repo}" has not been downloaded, and Hugging Face cannot be reached. '
        f"Once it can, run: hf download {repo} --revision {commit}"
    )


def _cached_listing(repo: str, commit: str) -> set[str] | None:
    """The names of a commit's files, which newer clients keep when they download a whole model."""
    if not hasattr(hub, "get_cached_repo_tree"):
        return None
    try:
        return {file.path for file in hub.get_cached_repo_tree(repo, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _download_weights(repo: str, names: Sequence[str], revision: str | None, judge: Judge) -> Path:
    # These come first, so that a model whose weights have arrived works offline.
    download = partial(_download, repo, revision=revision)
    configs = [download(name) for name in ("config.json", "preprocessor_config.json")]
    adapter = download(ADAPTER_CONFIG)
    if configs[0] and not adapter:
        judge(configs[0])
    if path := next(filter(None, map(download, names)), None):
        return path
    if adapter:
        raise adapter_error(repo)
    # A mirror answers an unknown id as it does a missing file, and the client then caches nothing.
    if not any(configs) and hub.try_to_load_from_cache(repo, names[0], revision=revision) is None:
        raise CheckpointError(_no_revision(repo, revision) if revision else _unknown(repo))
    pickled = names[-1].removesuffix(".index.json")
    raise CheckpointError(
        f'"{repo}" on Hugging Face has no safetensors weights, nor a {pickled}. '
        "Download its file of weights and pass that path, or choose another model."
    )


def _earlier_main(repo: str, names: Sequence[str]) -> Path | None:
    """The weights that "main" gave when it was last loaded here.

    Any download moves the cache's "main" to the newest commit, without fetching its weights. The
    cache does not say which branch its other commits are from, so we keep a note of our own.
    """
    try:
        commit = _note_of_main(repo).read_text(encoding="utf-8")
    except OSError:
        return None
    if path := _first_cached(repo, names, commit):
        warn(
            f'Hugging Face cannot be reached, and the newest weights of "{repo}" are not cached. '
            f'Those that you loaded last are used. Pin them with revision="{commit}".'
        )
    return path


def _remember_main(repo: str, commit: str) -> None:
    note = _note_of_main(repo)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(commit, encoding="utf-8")


def _note_of_main(repo: str) -> Path:
    return home() / "commits" / repo.replace("/", "--")


def snapshots_folder(repo: str) -> Path:
    """The folder in Hugging Face's cache that holds a folder for each commit of a model."""
    return Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")


def _on_offer(repo: str, names: Sequence[str]) -> str:
    """A sentence on the commits whose weights are cached, after a space."""
    snapshots = snapshots_folder(repo)
    commits = {path.parent.name for name in names for path in snapshots.glob(f"*/{name}")}
    if not commits:
        return ""
    return f" Or name a commit that is cached: {listing([f'{repo}@{c}' for c in sorted(commits)])}."


def _first_cached(repo: str, names: Sequence[str], revision: str | None) -> Path | None:
    return next(filter(None, (_cached(repo, name, revision) for name in names)), None)


def _cached(repo: str, name: str, revision: str | None) -> Path | None:
    found = hub.try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _download(repo: str, name: str, revision: str | None) -> Path | None:
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # The client takes a mirror's 404, which lacks the hub's own headers, for no answer at all.
        if _status(error) == HTTPStatus.NOT_FOUND:
            return None
        raise
    except errors.EntryNotFoundError:
        return None


def _status(error: BaseException) -> int | None:
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _no_revision(repo: str, revision: str | None) -> str:
    return f'"{repo}" has no revision "{revision}". Name one of its branches, tags or commits.'


def _unknown(repo: str) -> str:
    return (
        f'"{repo}" is neither a local path nor a model on Hugging Face. Check the spelling. '
        "If the model is private, log in with `hf auth login` or set HF_TOKEN."
    )


def _explain(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f'"{repo}" is a gated model. Accept its terms at https://huggingface.co/{repo}, '
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return _unknown(repo)
    if status := _status(error):
        return (
            f'"{repo}" is no local path, and Hugging Face answered it with HTTP {status}. '
            "Check the spelling, your token and any proxy, or try again later."
        )
    if isinstance(error, OSError) and error.filename:
        return f'Cannot store "{repo}": {error}. Free some space, or set HF_HOME to another folder.'
    return (
        f'"{repo}" is no local path and has not been downloaded, and Hugging Face cannot be '
        f"reached ({type(error.__cause__ or error).__name__}). Check the network and "
        "HF_HUB_OFFLINE, or pass a local folder."
    )
