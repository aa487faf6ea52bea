"""A small pretrained sentence encoder, which tells the classifier what words mean."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from stateward._observe.telemetry import logger
from stateward.agent.learn.features import Array, Text

log = logger("agent")

SETTING = "STATEWARD_ENCODER"
_MODEL = "Xenova/all-MiniLM-L6-v2"
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
_TOKENS = 128


class Encoder:
    def __init__(self, model: Path, tokenizer: Path) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        import tokenizers

        onnxruntime.disable_telemetry_events()
        weights = model.read_bytes()
        self.digest = hashlib.sha256(weights + tokenizer.read_bytes()).hexdigest()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # texts run side by side, which scales better
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        settings = tokenizers.Tokenizer.from_file(str(tokenizer))
        settings.padding = None
        settings.truncation = tokenizers.Truncation(max_length=_TOKENS)
        self._tokenizer = settings.compile()

    def encode(self, texts: Sequence[Text]) -> Array:
        """A unit vector for each text."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            return np.array(list(pool.map(self._encode, texts)))

    def _encode(self, text: Text) -> Array:
        # One text at a time: the model quantises a batch as a whole, which would make an
        # issue's vector depend on its neighbours.
        ids = np.array([self._tokenizer.encode(f"{text.title}. {text.own}").ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        vector: Array = self._session.run(None, inputs)[0][0].mean(axis=0)
        return vector / float(np.linalg.norm(vector))


def open_encoder() -> Encoder | None:
    """The encoder, or None if it is switched off or, with a warning, cannot be had."""
    setting = os.environ.get(SETTING, "").strip()
    if setting.lower() == "off":
        return None
    try:
        return Encoder(*(Path(setting, name) if setting else _fetch(name) for name in _FILES))
    except Exception as error:  # the hub, the runtime and the tokenizer share no base class
        log.warning(
            "The sentence encoder %s is unavailable (%s). Going by words alone, which is a little "
            "less accurate. Set %s to a folder that holds %s, or to `off`.",
            setting or _MODEL,
            str(error).partition("\n")[0][:200],
            SETTING,
            " and ".join(_FILES),
        )
        return None


def _fetch(name: str) -> Path:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(_MODEL, name, revision=_REVISION), str):
        return Path(cached)
    # With no network the download would retry for half a minute. This fails at once.
    url = hub.hf_hub_url(_MODEL, name, revision=_REVISION)
    hub.get_hf_file_metadata(url, token=False, timeout=10)
    return Path(hub.hf_hub_download(_MODEL, name, revision=_REVISION, token=False))
