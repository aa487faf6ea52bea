"""The append-only, hash-chained log. docs/format.md describes its bytes."""
