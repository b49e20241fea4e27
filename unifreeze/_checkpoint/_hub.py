"""Files from the Hugging Face Hub. What is in its cache is used without asking the network."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from unifreeze._checkpoint._weights import shard_names
from unifreeze._errors import CheckpointError


def fetch_weights(repo: str, names: Sequence[str]) -> Path:
    """The first of these files that a model has, with its shards."""
    try:
        path = next(filter(None, (_cached(repo, name) for name in names)), None)
        path = path or _download_weights(repo, names)
        for name in shard_names(path) if path.suffix == ".json" else ():
            if not (path.parent / name).is_file():
                hub.hf_hub_download(repo, name, revision=path.parent.name)
    except CheckpointError:
        raise
    except Exception as error:  # each version of the client has other HTTP errors
        raise CheckpointError(_explain(repo, error)) from None
    return path


def fetch_beside(repo: str, name: str) -> Path | None:
    """A small file that another program may have left out when it cached the weights."""
    if hub.try_to_load_from_cache(repo, name) is not None:  # it is there, or known not to exist
        return _cached(repo, name)
    try:
        return _download(repo, name)
    except Exception as error:
        raise CheckpointError(_explain(repo, error)) from None


def _download_weights(repo: str, names: Sequence[str]) -> Path:
    # These come first, so that a model whose weights have arrived works offline.
    configs = [_download(repo, name) for name in ("config.json", "preprocessor_config.json")]
    if path := next(filter(None, (_download(repo, name) for name in names)), None):
        return path
    # A mirror answers an unknown id as it does a missing file, and the client then caches nothing.
    if not any(configs) and hub.try_to_load_from_cache(repo, names[0]) is None:
        raise CheckpointError(_unknown(repo))
    raise CheckpointError(
        f'"{repo}" on Hugging Face has no safetensors weights, nor a pytorch_model.bin. '
        "Download its file of weights and pass that path, or choose another model."
    )


def _cached(repo: str, name: str) -> Path | None:
    found = hub.try_to_load_from_cache(repo, name)
    return Path(found) if isinstance(found, str) else None


def _download(repo: str, name: str) -> Path | None:
    try:
        return Path(hub.hf_hub_download(repo, name))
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
