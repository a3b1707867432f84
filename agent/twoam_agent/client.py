"""Chat completions from any OpenAI-compatible server."""

import email.utils
import logging
import os
import re
import time
from typing import Any

import httpx

from twoam.errors import InputError, TwoamError
from twoam_agent.completion import Completion, Response, excerpt
from twoam_agent.errors import BadReply, Busy, Looping, Refused, TooLong
from twoam_agent.options import VlmOptions

KEY_VARIABLE = "TWOAM_VLM_KEY"
MAX_RESPONSE_BYTES = 1 << 20
LONGEST_WAIT_S = 60.0
"""Rate limits are mostly by the minute. A longer wait is an error until it is over."""

_KEY_REMEDY = f"Set {KEY_VARIABLE} to the server's key"
_REMEDIES = {401: _KEY_REMEDY, 403: _KEY_REMEDY, 404: "Check --model, and that --vlm ends in /v1"}
_ABOUT_LENGTH = re.compile(
    r"context[ _](size|length|window)|maximum model length|maximum number of tokens"
    r"|image\(s\) may be provided|supports (one|up to \d+) image",
    re.IGNORECASE,
)
_ABOUT_SCHEMA = re.compile(r"response_format|schema|grammar", re.IGNORECASE)

_log = logging.getLogger(__name__)


class VlmClient:
    def __init__(self, options: VlmOptions) -> None:
        self._url = _endpoint(options.url)
        self._timeout_s, self._extra = options.timeout_s, options.extra
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} must be one line of ASCII text")
        self._settings: dict[str, Any] = {"model": options.model, "temperature": 0}
        self._length_field, self._takes_schema = "max_tokens", True
        self._ready_s = 0.0
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=options.timeout_s,
            follow_redirects=False,
            trust_env=self._url.scheme == "https",  # Over plain HTTP, a proxy would read the key and the pictures.
        )

    def complete(self, messages: list[dict[str, Any]], schema: dict[str, Any], reply_tokens: int) -> Completion:
        plain = {"messages": messages}
        if not self._takes_schema:
            return self._request(plain, reply_tokens)
        form = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        try:
            return self._request({**plain, "response_format": form}, reply_tokens)
        except (Refused, Looping) as trouble:
            # Gemini does not say what it refuses. Only an answer without the schema shows that it was the cause.
            completion = self._request(plain, reply_tokens)
            self._takes_schema = False
            _log.warning("twoam-agent: replies are asked for without a JSON schema from now on. With it: %s", trouble)
            return completion

    def _request(self, fields: dict[str, Any], reply_tokens: int) -> Completion:
        while True:
            self._wait_for_turn()
            request = self._settings | {self._length_field: reply_tokens} | fields | self._extra
            status, body = self._post({name: value for name, value in request.items() if value is not None})
            if status != 400 or not self._adapt(body):
                break
        response = Response.read(body)
        if status != 200 or response.error:
            raise self._failure(status, body)
        if (completion := response.completion()) is None:
            raise BadReply(f"{self._url} did not answer with a chat completion: {excerpt(body)}")
        return completion

    def _wait_for_turn(self) -> None:
        wait_s = self._ready_s - time.monotonic()
        if wait_s > LONGEST_WAIT_S:
            minutes = f"{wait_s / 60:.0f} min"
            raise TwoamError(f"{self._url} takes no request for another {minutes}. Check the key's quota")
        if wait_s > 0:
            _log.warning("twoam-agent: waiting %.1f s, as the VLM's server asks", wait_s)
            time.sleep(wait_s)

    def _post(self, request: dict[str, Any]) -> tuple[int, str]:
        deadline, body = time.monotonic() + self._timeout_s, bytearray()
        try:
            with self._http.stream("POST", self._url, json=request) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise BadReply(f"the reply is longer than {MAX_RESPONSE_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:  # The library's timeout starts again with every byte.
                        raise httpx.ReadTimeout("")
        except httpx.TimeoutException:
            raise TwoamError(f"{self._url} did not answer within {self._timeout_s:g} s. Raise --vlm-timeout") from None
        except httpx.ConnectError as error:
            raise TwoamError(f"cannot reach the VLM at {self._url} ({error}). Start it, or change --vlm") from None
        except httpx.HTTPError as error:
            raise Busy(f"the connection to {self._url} broke ({type(error).__name__})") from None
        text = body.decode(errors="replace")
        if response.status_code in (429, 503):
            self._ready_s = time.monotonic() + _retry_after_s(response.headers, text)
        # Servers quote keys back. A placeholder as short as `x` is no secret, and hiding it would damage replies.
        if len(self._key) >= 8 or (self._key and response.status_code != 200):
            for spelling in (self._key, self._key.replace("/", "\\/")):
                text = text.replace(spelling, "***")
        return response.status_code, text

    def _adapt(self, complaint: str) -> bool:
        """OpenAI's reasoning models refuse two settings that other servers need. True if a setting changed."""
        if self._length_field == "max_tokens" and "'max_completion_tokens' instead" in complaint:
            self._length_field = "max_completion_tokens"
            return True
        return "'temperature'" in complaint and self._settings.pop("temperature", None) is not None

    def _failure(self, status: int, body: str) -> TwoamError:
        if 300 <= status < 400:
            return TwoamError(f"{self._url} redirects ({status}), and is not followed. Give --vlm the final address")
        text = f"{self._url} answered {status}: {excerpt(body)}"
        if status in (408, 429):
            return Busy(text)
        if status == 413 or _ABOUT_LENGTH.search(body):
            return TooLong(f"{text}. Give the server more context, or lower --context-tokens or --image-side")
        if status == 400 and "API key" in body:  # As Gemini answers a wrong one.
            return TwoamError(f"{text}. {_KEY_REMEDY}")
        if status in (200, 400, 422) or (status >= 500 and _ABOUT_SCHEMA.search(body)):
            return Refused(f"{text}. Check --vlm, --model and --vlm-extra, and that the model takes pictures")
        return Busy(text) if status >= 500 else TwoamError(f"{text}. {_REMEDIES.get(status, 'Check --vlm')}")


def _retry_after_s(headers: httpx.Headers, body: str) -> float:
    """HTTP gives seconds or a date, and Gemini gives its delay in the body."""
    header = headers.get("Retry-After", "")
    if match := re.fullmatch(r"(\d{1,9}(\.\d+)?)", header) or re.search(r'"retryDelay":\s*"(\d{1,9}(\.\d+)?)s"', body):
        return float(match[1])
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _endpoint(base: str) -> httpx.URL:
    try:
        url = httpx.URL(base.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo or url.query:
        raise InputError(f"--vlm takes no password or query, since it is printed. Put the key in {KEY_VARIABLE}")
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("--vlm must be a URL such as http://127.0.0.1:8000/v1")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return url.copy_with(path=f"{path}/chat/completions")
