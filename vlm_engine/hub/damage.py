"""Finds the damaged files of a model. A download has checksums; an owner's folder has only its form."""

import hashlib
import json
import logging
import os
import re
from pathlib import Path

from vlm_engine.hub import layout, seal
from vlm_engine.hub.tensors import shards_of, tensors_in

log = logging.getLogger(__name__)

_LOADED_JSON = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer_config")


def seal_of(snapshot: Path) -> seal.Seal:
    """It lies with the download, so that it is shared and removed with it."""
    return seal.Seal(snapshot, snapshot.parents[1] / f"gatepost-{snapshot.name}.seal")


def in_download(snapshot: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """What is wrong with each damaged file. Those that another program downloaded are sealed if sound."""
    sealed = seal_of(snapshot)
    faults = sealed.faults(is_thorough=is_thorough)
    names = (file.name for file in sorted(snapshot.glob("[!.]*")) if file.is_file())
    unsealed = [name for name in names if layout.is_wanted(name) and name not in sealed]
    if not unsealed:
        return faults
    can_seal = os.access(snapshot.parents[1], os.W_OK)  # If not, every start would read them all.
    is_thorough = is_thorough or can_seal
    for name in unsealed:
        file = snapshot / name
        if fault := _malformed(file, is_thorough) or (is_thorough and _unlike_its_blob(file)):
            faults[name] = fault
    if can_seal:
        try:
            sealed.add(name for name in unsealed if name not in faults)
        except OSError as error:
            log.warning("The files in %s will be read again at each start: %s", snapshot, error)
    return faults


def in_own_folder(folder: Path, *, is_thorough: bool = False) -> dict[str, str]:
    """The owner may change these files at will, so a change is no fault."""
    files = [*(folder / f"{name}.json" for name in (*_LOADED_JSON, "tokenizer")), *shards_of(folder)]
    return {file.name: fault for file in files if file.exists() and (fault := _malformed(file, is_thorough))}


def _malformed(file: Path, is_thorough: bool) -> str | None:
    try:
        if file.suffix == ".safetensors":
            tensors_in(file)
        elif file.name == "model.safetensors.index.json":  # mlx-vlm does without one that it cannot read.
            return None
        elif file.suffix == ".json" and (is_thorough or file.stat().st_size <= seal.SMALL_BYTES):
            json.loads(file.read_bytes())
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        return f"{file.name} is not valid JSON ({error})" if file.suffix == ".json" else str(error)
    return None


def _unlike_its_blob(file: Path) -> str | None:
    """The hub's own client links each large file to a blob that is named by its SHA-256."""
    if not (file.is_symlink() and re.fullmatch("[0-9a-f]{64}", promised := file.readlink().name)):
        return None
    try:
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        return f"{file.name} cannot be read ({error.strerror})"
    return None if found == promised else f"{file.name} does not match its checksum"
