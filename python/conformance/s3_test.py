"""The round trip through S3, with the real SmolLM2."""

from pathlib import Path

from huggingface_hub import snapshot_download

from python.tests import s3_test


class SmolLm2(s3_test.RoundTrip):
    def model(self):
        files = ["*.json", "model.safetensors"]
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
