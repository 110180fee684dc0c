"""The files of a model, from a folder or from the Hugging Face hub."""

import errno
import importlib
import json
import os
import pathlib
from types import ModuleType
from typing import Any, Literal

Source = str | os.PathLike[str]
_OF_THE_DISK = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES


def optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'Language models need {name}. In a clone: pip install ".[lm]"', name=name
        ) from error


def fetch(source: Source, revision: str | None, name: str) -> pathlib.Path:
    """Raises `FileNotFoundError` where the model has no such file, and else another `OSError`."""
    if (folder := pathlib.Path(source).expanduser()).is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to a name on the hub, and {source} is a folder.")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The folder {source} holds no {name}.")
        return folder / name
    hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
    where = f"{source}" + (f" at revision {revision}" if revision else "")
    absent = errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError
    try:
        return pathlib.Path(hub.hf_hub_download(str(source), name, revision=revision))
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{where} is gated. Accept its terms on the hub, and then log in with `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{where} is no folder, and the hub could not be reached for its {name}: {error}"
        ) from error
    except (*absent, errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{where} is no folder, and the hub did not give its {name}: {error}"
        ) from error
    except Exception as error:  # the hub passes on those of whichever client it downloads with
        if getattr(error, "errno", None) in _OF_THE_DISK:
            raise OSError(
                f"{name} of {where} could not be stored: {error}. Set HF_HOME to another folder."
            ) from error
        raise ConnectionError(
            f"The download of {name} from {where} broke off: {error!r}. Try again."
        ) from error


def read_json(path: pathlib.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def load_tokenizer(source: Source, revision: str | None) -> Any:
    path, tokenizers = fetch(source, revision, "tokenizer.json"), optional("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the only kind that it raises
        raise ValueError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    return tokenizer


def special_token(source: Source, revision: str | None, role: Literal["bos", "eos"]) -> int:
    """The one that the tokenizer's settings name, and else the one in config.json."""

    def field(file: str, name: str) -> Any:
        try:
            settings = read_json(fetch(source, revision, file))
        except FileNotFoundError:
            return None
        return settings.get(name) if isinstance(settings, dict) else None

    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        if named := field(file, f"{role}_token"):
            text = named.get("content") if isinstance(named, dict) else named
            if (token := load_tokenizer(source, revision).token_to_id(str(text))) is None:
                raise ValueError(f"The {role}_token of {file}, {text!r}, is not in tokenizer.json.")
            return int(token)
    token = field("config.json", f"{role}_token_id")
    token = token[0] if isinstance(token, list) and token else token  # chat models list several
    if type(token) is not int or not 0 <= token < 2**31:
        raise ValueError(
            f"{source} names no {'start' if role == 'bos' else 'end'} token: it has no "
            f"{role}_token in tokenizer_config.json, and no {role}_token_id in config.json."
        )
    return token
