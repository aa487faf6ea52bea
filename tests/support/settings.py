from pathlib import Path

KEY = "Zmlyc3Qga2V5IGZvciB0aGUgdGVzdHMgb2YgdGhlIGxvZw=="
OTHER_KEY = "c2Vjb25kIGtleSBmb3IgdGhlIHRlc3RzIG9mIHRoZSBsb2c="


def configure(text):
    Path(".github").mkdir(exist_ok=True)
    Path(".github/stateward.yml").write_bytes(text if isinstance(text, bytes) else text.encode())


def on_disk(*folders):
    """Every byte in these folders, to show that a secret is in none of them."""
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files)
