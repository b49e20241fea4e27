"""Files from the Hugging Face Hub. What is in its cache is used without asking the network."""

from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from unifreeze._checkpoint._weights import ADAPTER_CONFIG, adapter_error, shard_names
from unifreeze._errors import CheckpointError, warn


def fetch_weights(repo: str, names: Sequence[str], revision: str | None = None) -> Path:
    """The first of these files that a model has, with its shards. Its folder names its commit."""
    try:
        path = next(filter(None, (_cached(repo, name, revision) for name in names)), None)
        try:
            path = path or _download_weights(repo, names, revision)
        except errors.LocalEntryNotFoundError:
            if revision or not (path := _left_behind(repo, names)):
                raise
        for name in shard_names(path) if path.suffix == ".json" else ():
            if not (path.parent / name).is_file():
                hub.hf_hub_download(repo, name, revision=path.parent.name)
    except CheckpointError:
        raise
    except errors.RevisionNotFoundError:
        raise CheckpointError(_no_revision(repo, revision)) from None
    except Exception as error:  # each version of the client has other HTTP errors
        raise CheckpointError(_explain(repo, error)) from None
    return path


def fetch_beside(repo: str, name: str, commit: str) -> Path | None:
    """A small file that another program may have left out when it cached the weights."""
    if hub.try_to_load_from_cache(repo, name, revision=commit) is not None:
        return _cached(repo, name, commit)  # it is there, or known not to exist
    try:
        return _download(repo, name, commit)
    except Exception as error:
        raise CheckpointError(_explain(repo, error)) from None


def _download_weights(repo: str, names: Sequence[str], revision: str | None) -> Path:
    # These come first, so that a model whose weights have arrived works offline.
    download = partial(_download, repo, revision=revision)
    configs = [download(name) for name in ("config.json", "preprocessor_config.json")]
    if path := next(filter(None, map(download, names)), None):
        return path
    if download(ADAPTER_CONFIG):
        raise adapter_error(repo)
    # A mirror answers an unknown id as it does a missing file, and the client then caches nothing.
    if not any(configs) and hub.try_to_load_from_cache(repo, names[0], revision=revision) is None:
        raise CheckpointError(_no_revision(repo, revision) if revision else _unknown(repo))
    pickled = names[-1].removesuffix(".index.json")
    raise CheckpointError(
        f'"{repo}" on Hugging Face has no safetensors weights, nor a {pickled}. '
        "Download its file of weights and pass that path, or choose another model."
    )


def _left_behind(repo: str, names: Sequence[str]) -> Path | None:
    """Any download moves the cache's "main" to the newest commit, without fetching its weights."""
    home = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    found = [path for name in names for path in home.glob(f"*/{name}") if path.is_file()]
    if path := max(found, key=lambda path: path.lstat().st_mtime, default=None):
        warn(
            f'Hugging Face cannot be reached, and the newest weights of "{repo}" are not cached. '
            f'Those of an earlier download are used. Pin them with revision="{path.parent.name}".'
        )
    return path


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
