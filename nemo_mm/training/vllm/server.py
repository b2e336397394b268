"""Talk to `vllm serve` over HTTP."""

import json
import logging
import time
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from nemo_mm.errors import JobError
from nemo_mm.utils.console import quoted

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LOGPROBS_MODE = "processed_logprobs"
_START = f"VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --logprobs-mode {_LOGPROBS_MODE}"


class NoAnswerError(JobError):
    """The server is not there, or too slow."""


class VllmServer:
    def __init__(self, url: str, seconds: float) -> None:
        """A request is given up after `seconds`."""
        self.url, self._seconds = url.rstrip("/").removesuffix("/v1"), seconds
        self._opener = build_opener(ProxyHandler({}))  # the server is on a private network

    def connect(self, patience: float) -> str:
        """Wait for the server, check how it was started, and return the name of its model."""
        self._wait(patience)
        way_out = f"Start it as `{_START}`."
        settings = self._request("/server_info?config_format=json", way_out=way_out)
        try:
            mode = settings["vllm_config"]["model_config"]["logprobs_mode"]
            name: str = self._request("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError) as error:
            raise self.unreadable(error) from error
        if mode != _LOGPROBS_MODE:
            raise JobError(
                f"The vLLM server at {self.url} reports {mode}, and not the probabilities that it "
                f"samples with. {way_out}"
            )
        return name

    def load_weights(self, folder: Path) -> None:
        """Have the server read a folder's tensors, and forget all that the old ones computed."""
        way_out = (
            f"It must be able to read {folder} (model.grpo.vllm_weights_dir), and serve a model "
            "of the policy's shape, such as its export."
        )
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._request("/collective_rpc", call, way_out)
        self._request("/reset_encoder_cache", {})
        if (self._request("/reset_prefix_cache", {}) or {}).get("success") is False:
            raise JobError(
                f"The vLLM server at {self.url} could not clear its cache, as it is answering "
                "other requests. Give the run a server of its own."
            )

    def complete(self, body: dict[str, Any]) -> Any:
        return self._request(
            "/v1/chat/completions" if "messages" in body else "/v1/completions", body
        )

    def unreadable(self, error: Exception) -> JobError:
        return JobError(
            f"The server at {self.url} does not answer as vLLM does ({quoted(error, 200)}). Check "
            "model.grpo.vllm_server_base_url, and that it is vLLM 0.23 or later."
        )

    def _wait(self, patience: float) -> None:
        deadline, has_told = time.monotonic() + patience, False
        while True:
            try:
                self._request("/health", seconds=max(patience, _POLL_SECONDS))
                return
            except NoAnswerError as error:
                if time.monotonic() >= deadline:
                    raise JobError(
                        f"No vLLM server answers at {self.url} ({error.__cause__}). Start one as "
                        f"`{_START}`. If it is still loading, raise model.grpo.vllm_server_timeout."
                    ) from error
            if not has_told:
                log.info("Waiting up to %g s for the vLLM server at %s.", patience, self.url)
            has_told = True
            time.sleep(_POLL_SECONDS)

    def _request(
        self, path: str, body: Any = None, way_out: str = "", seconds: float | None = None
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=seconds or self._seconds) as response:
                return json.loads(response.read() or "null")
        except HTTPError as error:
            with error:
                said = error.read(400).decode(errors="replace")
            raise JobError(
                f"The vLLM server at {self.url} answered {path} with {error.code}: {said} "
                f"{way_out or 'Its own log may tell more.'}"
            ) from error
        except (OSError, HTTPException) as error:
            raise NoAnswerError(
                f"The vLLM server at {self.url} did not answer {path} ({error}). If it has died, "
                "start it again and resume the run. If it is slow, raise trainer.timeout_seconds."
            ) from error
        except ValueError as error:
            raise self.unreadable(error) from error
