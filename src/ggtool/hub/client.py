"""Requests to the hub, through huggingface-hub's client and so with its token, proxies, retries and offline mode."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

from ggtool.errors import GgtoolError

T = TypeVar("T")
_BUSY = (429, *range(500, 600))
_MAX_FRUITLESS = 5  # replies in a row that bring no new byte


class UnreachableError(GgtoolError):
    """The hub gave no answer, so the caller may fall back on the cache."""


@dataclass(frozen=True)
class Blob:
    """The hash and size of a file on the hub. `etag` is its SHA-256, or for a small file its Git hash."""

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
        kind = UnreachableError if status in _BUSY else GgtoolError
        advice = f"; {login}" if status in (401, 403) else ""
        reason = error.server_message or error.response.reason_phrase
        raise kind(f"{label}: download failed: the hub answered {status} {reason}{advice}") from None
    except (errors.HFValidationError, ImportError) as error:  # a SOCKS proxy needs a package, which the error names
        raise GgtoolError(f"{label}: {error}") from None
    except httpx2.HTTPError as error:
        raise UnreachableError(f"{label}: download failed: {error}; try again, and it will resume") from None


def _patiently(ask: Callable[[], T]) -> T:
    """Call `ask`, and again after waiting out a busy hub. The library's own switch would wait for no network too."""
    import httpx2
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

    try:
        return ask()
    except httpx2.ReadTimeout as error:
        request = error.request
    except HfHubHTTPError as error:
        if error.response.status_code not in _BUSY:
            raise
        request = error.response.request
    http_backoff("HEAD", str(request.url), headers=request.headers, follow_redirects=False, timeout=10)
    return ask()


def _checked(label: str, what: str, value: str | None) -> str:
    """Return a commit or an ETag if it is safe to use as a file name."""
    if not value or not re.fullmatch(r"[\w-]{1,128}", value):
        raise UnreachableError(f"{label}: download failed: the reply has no {what}; check HF_ENDPOINT and any proxy")
    return value


def list_files(label: str, repository: str, revision: str) -> tuple[str, list[str]]:
    """Return the commit that `revision` names, and its files."""
    from huggingface_hub import HfApi, constants

    with _explained(label):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = _patiently(lambda: HfApi().model_info(repository, revision=revision, timeout=timeout))
    names = [sibling.rfilename for sibling in info.siblings or ()]
    return _checked(label, "commit", info.sha), [name for name in names if is_plain_name(name)]


def is_plain_name(name: str) -> bool:
    """Whether a file's name stays inside its folder, on any system."""
    return name.isprintable() and not re.search(r"[\\:]", name) and not {"", ".", ".."} & set(name.split("/"))


def find_file(label: str, repository: str, revision: str, name: str) -> tuple[str, Blob] | None:
    """Return the commit that `revision` names and the file's content there, or None if it has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    with _explained(label):
        try:
            found = _patiently(lambda: get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)))
        except errors.HfHubHTTPError as error:
            # Mirrors answer a bare 404, without the hub's word on what is missing.
            is_vague = type(error) is errors.HfHubHTTPError and error.response.status_code == 404
            if is_vague or isinstance(error, errors.RemoteEntryNotFoundError):
                return None
            raise
    commit, etag = _checked(label, "commit", found.commit_hash), _checked(label, "ETag", found.etag)
    return commit, Blob(etag, int(_checked(label, "size", None if found.size is None else str(found.size))))


def read_span(label: str, url: str, span: range) -> Iterator[bytes]:
    """Yield exactly the bytes of `span`, even from a server that ignores Range. A transfer that breaks resumes."""
    import httpx2
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

    n_fruitless = 0
    while span:
        if (n_fruitless := n_fruitless + 1) > _MAX_FRUITLESS:
            raise UnreachableError(f"{label}: download failed: no more bytes arrive; try again, and it will resume")
        headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        request = http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with _explained(label), request as response, suppress(httpx2.TransportError):
            hf_raise_for_status(response)
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if not sent and response.status_code == 206:
                raise GgtoolError(f"{label}: download failed: the server did not say which bytes it sent")
            offset, stop = int(sent[1]) if sent else 0, span.stop
            for chunk in response.iter_bytes():
                if span and offset <= span.start < offset + len(chunk):
                    yield (part := chunk[span.start - offset : stop - offset])
                    span, n_fruitless = span[len(part) :], 0
                if (offset := offset + len(chunk)) > stop:
                    break


def read_rest(label: str, url: str, file: BinaryIO) -> None:
    """Complete `file`. This is `hf_hub_download`'s transfer, without its starting afresh after a kill."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    constants.DOWNLOAD_CHUNK_SIZE = 8 << 10  # a break loses the chunk in hand, and only a whole one counts as progress
    with _explained(label):
        file_download.http_get(url, file, resume_size=file.tell(), headers=build_hf_headers(), displayed_filename=label)
