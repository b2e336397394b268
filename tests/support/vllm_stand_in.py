"""A server on the loopback address that answers as `vllm serve` does, with a transformers model."""

import base64
import io
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

SETTINGS = {"vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs"}}}


class StandIn:
    def __init__(self, export):
        self._folder = Path(shutil.copytree(export, "served"))
        self.processor, self._model = AutoProcessor.from_pretrained(export), self._load()
        self._encoder = self._model
        self.updates = []
        """The names of the tensors of each update."""
        self.routes = {
            "/health": lambda body: None,
            "/v1/models": lambda body: {"data": [{"id": "served"}]},
            "/v1/completions": self._completions,
            "/v1/chat/completions": self._chat,
            "/server_info?config_format=json": lambda body: SETTINGS,
            "/collective_rpc": lambda body: getattr(self, body["method"])(**body["kwargs"]),
            "/reset_encoder_cache": lambda body: setattr(self, "_encoder", self._model),
            "/reset_prefix_cache": lambda body: {"success": True},
        }

    def _load(self):
        return AutoModelForImageTextToText.from_pretrained(self._folder, dtype=torch.float32)

    def reload_weights(self, weights_path):
        """Images keep their old features until the encoder's cache is reset."""
        file = self._folder / "model.safetensors"
        held, new = load_file(file), {}
        for path in Path(weights_path).glob("*.safetensors"):
            new |= load_file(path)
        assert {name: held[name].shape for name in new} == {n: t.shape for n, t in new.items()}
        save_file(held | new, self._folder / "next", {"format": "pt"})
        (self._folder / "next").replace(file)
        self._model = self._load()
        self.updates.append(set(new))
        return {"results": [None]}

    def _completions(self, body):
        choices = self._sample({"input_ids": torch.tensor([body["prompt"]])}, body)
        for choice in choices:
            choice["prompt_token_ids"] = body["prompt"]
            choice["logprobs"] = {"token_logprobs": choice["logprobs"]}
        return {"choices": choices}

    def _chat(self, body):
        images = []
        for part in (part for message in body["messages"] for part in message["content"]):
            if part["type"] == "image_url":
                content = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
                images.append(Image.open(io.BytesIO(content)))
                part["type"] = "image"
        text = self.processor.apply_chat_template(
            body["messages"], add_generation_prompt=True, **body["chat_template_kwargs"]
        )
        inputs = self.processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )
        choices = self._sample(dict(inputs), body)
        for choice in choices:
            choice["logprobs"] = {"content": [{"logprob": value} for value in choice["logprobs"]]}
        return {"prompt_token_ids": inputs["input_ids"][0].tolist(), "choices": choices}

    @torch.no_grad()
    def _sample(self, inputs, body):
        assert body["model"] == "served" and body["return_token_ids"]
        encoder = self._encoder.model
        self._model.model.rope_deltas = None  # Qwen's models remember the last prompt's positions
        self._model.model.get_image_features = type(encoder).get_image_features.__get__(encoder)
        stops, choices = body["stop_token_ids"], []
        for index in range(body["n"]):
            generator = torch.Generator().manual_seed(body["seed"] + index)
            ids, log_probs, output = [], [], self._model(**inputs, use_cache=True)
            while True:
                logits = output.logits[0, -1]
                for token, bias in body["logit_bias"].items():
                    logits[int(token)] += bias
                values = (logits / body["temperature"]).log_softmax(0)
                ids.append(int(values.exp().multinomial(1, generator=generator)))
                log_probs.append(float(values[ids[-1]]))
                if ids[-1] in stops or len(ids) == body["max_tokens"]:
                    break
                last, cache = torch.tensor([ids[-1:]]), output.past_key_values
                output = self._model(input_ids=last, past_key_values=cache)
            reason = "stop" if ids[-1] in stops else "length"
            choices.append(
                {"index": index, "token_ids": ids, "logprobs": log_probs, "finish_reason": reason}
            )
        return choices[::-1]


@contextmanager
def serving(routes):
    """Yield the address of a server that answers each path with a function of the request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            status, answer = 404, {"detail": "Not Found"}
            if self.path in routes:
                try:
                    status, answer = 200, routes[self.path](body)
                except Exception as error:
                    status, answer = 500, {"error": {"message": repr(error)}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"" if answer is None else json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
