"""Requests to the hub, through huggingface-hub's client and so with its endpoint, token and offline mode."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ggtool.errors import GgtoolError

log = logging.getLogger(__name__)

_PAUSES = (0, 1, 2, 4)  # seconds before each new try, for as long as no byte arrives


class UnreachableError(GgtoolError):
    """The hub gave no answer, so what the cache holds is the best there is."""


@dataclass(frozen=True)
class Blob:
    """A file's content. Its `etag` is its SHA-256, or for a small file its Git hash."""

    etag: str
    n_bytes: int


@contextmanager
def _explained(label: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        page = re.sub(r"/api/models|/(resolve|revision)/.*", "", str(error.response.url))
        raise GgtoolError(f"{label}: the repository is gated; accept its terms at {page}, then {login}") from None
    except errors.RepositoryNotFoundError:
        raise GgtoolError(f"{label}: no such repository; check its name, and if it is private, {login}") from None
    except errors.RevisionNotFoundError:
        raise GgtoolError(f"{label}: the repository has no such branch, tag or commit") from None
    except errors.OfflineModeIsEnabled:
        raise UnreachableError(f"{label}: download failed: it is not in the cache, and HF_HUB_OFFLINE is set") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        kind = UnreachableError if status == 429 or status >= 500 else GgtoolError
        advice = f"; {login}" if status in (401, 403) else ""
        reason = error.server_message or error.response.reason_phrase
        raise kind(f"{label}: download failed: the hub answered {status} {reason}{advice}") from None
    except errors.HFValidationError as error:
        raise GgtoolError(f"{label}: {error}") from None
    except httpx2.HTTPError as error:
        raise UnreachableError(f"{label}: download failed: {error}; try again, and it will resume") from None


def _checked(label: str, what: str, value: str | None) -> str:
    """Commits and ETags become file names."""
    if not value or not re.fullmatch(r"[\w-]{1,128}", value):
        raise UnreachableError(f"{label}: download failed: the reply has no {what}; check HF_ENDPOINT and any proxy")
    return value


def list_files(label: str, repository: str, revision: str) -> tuple[str, list[str]]:
    """The commit that `revision` names, and its files."""
    from huggingface_hub import HfApi, constants

    with _explained(label):
        info = HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    return _checked(label, "commit", info.sha), [name for name in names if is_plain_name(name)]


def is_plain_name(name: str) -> bool:
    """Whether a file's name stays inside its folder, on any system."""
    return name.isprintable() and not re.search(r"[\\:]", name) and not {"", ".", ".."} & set(name.split("/"))


def find_file(label: str, repository: str, revision: str, name: str) -> tuple[str, Blob] | None:
    """The commit that `revision` names and the file's content there, or None if it has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    with _explained(label):
        try:
            found = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
        except errors.HfHubHTTPError as error:
            # Mirrors answer a bare 404, without the hub's word on what is missing.
            is_vague = type(error) is errors.HfHubHTTPError and error.response.status_code == 404
            if is_vague or isinstance(error, errors.RemoteEntryNotFoundError):
                return None
            raise
    commit, etag = _checked(label, "commit", found.commit_hash), _checked(label, "ETag", found.etag)
    return commit, Blob(etag, int(_checked(label, "size", None if found.size is None else str(found.size))))


def _request(label: str, url: str, span: range) -> Iterator[tuple[int, bytes]]:
    """What the server sends for `span`, with the offset of each chunk. One that ignores Range sends it all."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, retry_on_exceptions=()
    ) as response:
        hf_raise_for_status(response)
        offset = 0
        if response.status_code == 206:
            if not (sent := re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))):
                raise GgtoolError(f"{label}: download failed: the server did not say which bytes it sent")
            offset = int(sent[1])
        for chunk in response.iter_bytes():
            yield offset, chunk
            offset += len(chunk)


def read_spans(label: str, repository: str, commit: str, name: str, spans: list[range]) -> Iterator[tuple[int, bytes]]:
    """Exactly the bytes of `spans`, which are in order, as chunks with their offsets. A broken transfer resumes."""
    import httpx2
    from huggingface_hub import hf_hub_url

    wanted, n_failures = [span for span in spans if span], 0
    with _explained(label):
        url = hf_hub_url(repository, name, revision=commit)
        while wanted:
            asked, problem = wanted[0], "the server sent other bytes than were asked for"
            try:
                for offset, chunk in _request(label, url, asked):
                    while wanted and offset <= wanted[0].start < offset + len(chunk):
                        part = chunk[wanted[0].start - offset : wanted[0].stop - offset]
                        yield wanted[0].start, part
                        rest = wanted[0][len(part) :]
                        wanted[:1], n_failures = [rest] if rest else [], 0
                    if not wanted and offset + len(chunk) > asked.stop:
                        break  # the rest of the file is on its way
            except httpx2.TransportError as error:
                problem = str(error)
                log.info("%s: the transfer broke (%s); resuming", label, problem)
            if wanted[:1] == [asked]:
                if n_failures == len(_PAUSES):
                    raise UnreachableError(f"{label}: download failed: {problem}; try again, and it will resume")
                time.sleep(_PAUSES[n_failures])
                n_failures += 1
