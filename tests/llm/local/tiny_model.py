"""A model with SmolLM2's layout and random weights, and a hub to download it from. It loads at once."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WIDTH = 64
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def source_files():
    import numpy as np

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = [*SPECIAL, *map(chr, [*printable, *range(256, 512 - len(printable))]), "ab"]
    square = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {
        "embed_tokens": (len(vocabulary), WIDTH),
        "norm": (WIDTH,),
        "layers.0.input_layernorm": (WIDTH,),
        "layers.0.post_attention_layernorm": (WIDTH,),
        **{f"layers.0.{name}_proj": (WIDTH, WIDTH) for name in square},
    }
    random, index, data = np.random.default_rng(0), {"__metadata__": {}}, b""
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if name == "embed_tokens":
            values[:3] = values[3 + 94 :] = 0  # so that it only ever says printable ASCII
        start, data = len(data), data + (values.view("<u4") >> 16).astype("<u2").tobytes()
        index[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps(index).encode()
    config = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 130000,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer = {
        "model": {"vocab": {token: number for number, token in enumerate(vocabulary)}, "merges": ["a b"]},
        "added_tokens": [{"id": number} for number in range(len(SPECIAL))],
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(header).to_bytes(8, "little") + header + data,
    }


class Hub(ThreadingHTTPServer):
    """Serves `files` as every repository. Unless `flowing`, weights stop halfway and set `stalled`."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.downloads = files, []
        self.flowing, self.stalled = threading.Event(), threading.Event()
        self.flowing.set()


@contextmanager
def serving(files):
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, commit = self.server, "a" * 40
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "any/any", "sha": commit, "siblings": [{"rfilename": file} for file in hub.files]}
        data = json.dumps(listing).encode() if self.path.startswith("/api/") else hub.files.get(name, b"")
        self.send_response(200 if data else 404)
        self.send_header("Content-Length", len(data))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.end_headers()
        if self.command == "HEAD":
            return
        hub.downloads += [name] if name else []
        with suppress(OSError):
            self.wfile.write(data[: len(data) // 2])
            if name == "model.safetensors" and not hub.flowing.is_set():
                hub.stalled.set()
                hub.flowing.wait()
            self.wfile.write(data[len(data) // 2 :])

    do_HEAD = do_GET
