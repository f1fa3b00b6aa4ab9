"""Files from the Hugging Face Hub, with errors that say what went wrong."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from llamalab._display import in_notebook, notebook_bar, printable
from llamalab._errors import LlamalabError, brief
from llamalab._interrupts import uninterrupted
from llamalab.files.disk import require_disk
from llamalab.sources.addresses import Address

SECONDS_TO_ANSWER, SECONDS_WHEN_BUSY = 10, 60
BUSY = (408, 429, 500, 502, 503, 504)  # the statuses on which the Hub's client tries again
OFFLINE_ADVICE = (
    'or supply a file: llamalab.load("model.gguf"), or `llamalab run model.gguf`. '
    "LLAMALAB_HOME can also point at a copy of another machine's model folder."
)


class DownloadError(LlamalabError):
    """The network or the Hub failed, and another try may succeed."""


class MissingFileError(LlamalabError):
    """The repository exists, and the file does not."""


def pinned(address: Address) -> Address:
    """The address of this file at the present commit, so that later requests see the same repository."""
    commit = _describe(address).commit_hash or ""
    return address._replace(commit=commit) if re.fullmatch("[0-9a-f]{40,64}", commit) else address


def size_of(address: Address) -> int:
    return _describe(address).size or 0


def _describe(address: Address) -> Any:
    """The client's retries take half a minute, so they are not spent on a Hub that is out of reach."""
    with _explained(address) as client:
        ask = partial(client.get_hf_file_metadata, client.hf_hub_url(**_arguments(address)))
        try:
            return ask(timeout=SECONDS_TO_ANSWER)
        except Exception as error:
            if not _is_busy(error):
                raise
        return ask(timeout=SECONDS_WHEN_BUSY, retry_on_errors=True)


def _arguments(address: Address) -> dict[str, str]:
    revision = address.commit or address.revision or "main"
    return {"repo_id": address.repository, "filename": address.file, "revision": revision}


def _is_busy(error: Exception) -> bool:
    """It was reached, and was slow, hung up, or asked us to wait."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    # By name: the HTTP library, and so its errors, changes with the Hub client's version.
    return status in BUSY or type(error).__name__ in ("ReadTimeout", "ReadError", "RemoteProtocolError")


def download(address: Address, folder: Path) -> Path:
    """Fetch one file into `folder`, with a progress bar."""
    require_disk(folder, 0 if (folder / address.file).exists() else size_of(address))
    with _explained(address) as client:
        bar = notebook_bar if in_notebook() and not client.utils.are_progress_bars_disabled() else None
        fetch = partial(client.hf_hub_download, **_arguments(address), local_dir=folder, tqdm_class=bar)
        try:
            return Path(fetch())
        except client.errors.HfHubHTTPError as error:
            if error.response.status_code < 500 or not _is_busy(error):
                raise
    read_range(address, 0, 1)  # the client waits out a server's error here, though not in a download
    with _explained(address):
        return Path(fetch())


def read_range(address: Address, start: int, stop: int) -> bytes:
    """Some bytes of a file, without the rest."""
    with _explained(address) as client:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        url = client.hf_hub_url(**_arguments(address))
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=SECONDS_WHEN_BUSY, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # a server may ignore the range
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece[skip:]
                skip = max(skip - len(piece), 0)
                if len(data) >= stop - start:
                    break
            return bytes(data[: stop - start])


def no_checkpoint(address: Address, error: MissingFileError) -> LlamalabError:
    example = address._replace(file="FILE.gguf")
    return LlamalabError(f"{error} If the repository holds GGUF files, name one: {example}.")


@contextmanager
def _explained(address: Address) -> Iterator[ModuleType]:
    """The Hub's client, with its errors put into words."""
    with uninterrupted():  # it imports its parts on first use
        import huggingface_hub
        from huggingface_hub import errors, file_download  # noqa: F401

    try:
        yield huggingface_hub
    except errors.LocalEntryNotFoundError as error:  # the client's wrapping for most of what goes wrong
        raise _explanation(address, error.__cause__ or error) from None
    except Exception as error:
        if (
            isinstance(error, OSError)
            and error.errno
            and not isinstance(error, ConnectionError | TimeoutError)
        ):
            raise  # the disk, not the network
        raise _explanation(address, error) from None


def _explanation(address: Address, error: BaseException) -> LlamalabError:
    from huggingface_hub import constants, errors

    page = address._replace(file="")
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(
            f"{page} is gated. Accept its licence at https://huggingface.co/{address.repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return DownloadError(
            f"{page} was not found: it does not exist, or is private. Check the spelling, or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        revision = _arguments(address)["revision"]
        return DownloadError(f"{Address(address.repository)} has no branch, tag or commit {brief(revision)}.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return MissingFileError(f"{page} has no file {address.file}.")
    if not isinstance(error, errors.HfHubHTTPError):
        if constants.HF_HUB_OFFLINE:
            return DownloadError(
                f"Cannot download {address}: the network is unavailable (HF_HUB_OFFLINE is set). "
                f"Unset it, {OFFLINE_ADVICE}"
            )
        return DownloadError(
            f"Cannot download {address}: the network is unavailable ({printable(str(error)[:120])}). "
            f"Check the connection, {OFFLINE_ADVICE}"
        )
    if (status := error.response.status_code) == 404:
        return MissingFileError(f"{address} was not found (HTTP 404). Check the spelling.")
    reason = f" ({printable(error.server_message[:400])})" if error.server_message else ""
    if status in BUSY:
        step = "It is busy or down. Try again in some minutes"
    elif status == 402:
        step = "Wait for the account's allowance to renew, log in with `hf auth login` if you have not"
    else:
        step = "Check what HF_TOKEN, or `hf auth login`, and any proxy allow"
    return DownloadError(f"The Hub refused {address} with HTTP {status}{reason}. {step}, {OFFLINE_ADVICE}")
