"""Models named `hf:OWNER/REPO`."""

from pathlib import Path

from ggtool.errors import GgtoolError

PREFIX = "hf:"
_CONVERSION_FILES = ["*.safetensors", "*.json", "chat_template.jinja"]
_OTHER_COPIES = ["*/*", "consolidated*"]  # ONNX exports and the like


def local_path(source: str) -> Path:
    """Where a source is on this machine. A hub repository is downloaded to the hub's cache first."""
    if not source.startswith(PREFIX):
        return Path(source).expanduser()
    repository = source.removeprefix(PREFIX)
    if repository.count("/") != 1 or "@" in repository:
        raise GgtoolError(f"{source}: a hub model is written hf:OWNER/REPO")

    import httpx2
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=_CONVERSION_FILES, ignore_patterns=_OTHER_COPIES))
    except errors.GatedRepoError:
        cause = "the repository is gated; accept its terms on the hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "no such repository; if it is private, run `hf auth login`"
    except (OSError, errors.HFValidationError, httpx2.HTTPError) as error:
        cause = "download failed: " + " ".join(str(error).split())
    raise GgtoolError(f"{source}: {cause}")
