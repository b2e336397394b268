"""Against a hub of our own, which names a revision that it cannot deliver."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.commands import run

STORED, NEWEST = "1" * 40, "2" * 40
LOCATE = "from nemo_mm.utils.hub import locate; print(locate('lab/model', 'key').folder().name)"
WEIGHTS = "from nemo_mm.utils.hub import locate; print(*locate('lab/model', 'key').weight_files())"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if "/tree/" in self.path else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "lab/model", "sha": NEWEST}).encode())


@pytest.fixture
def environment():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(Path("hub").resolve()),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()


def test_a_stored_model_outlasts_a_failing_hub(environment):
    missing = run([sys.executable, "-c", LOCATE], env=environment)
    assert "key: lab/model is no folder, and the hub did not deliver it" in missing.err

    stored = Path("hub/models--lab--model")
    for name, text in (("refs/main", STORED), (f"snapshots/{STORED}/config.json", "{}")):
        (stored / name).parent.mkdir(parents=True, exist_ok=True)
        (stored / name).write_text(text)
    found = run([sys.executable, "-c", LOCATE], env=environment)
    assert found.out.strip() == STORED and "Using the stored copy of lab/model" in found.err

    (stored / f"snapshots/{STORED}/model.safetensors").touch()
    found = run([sys.executable, "-c", WEIGHTS], env=environment)
    assert found.out.strip().endswith(f"{STORED}/model.safetensors")
