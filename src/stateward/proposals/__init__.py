"""What a read-only job asks for, and the trusted job that checks and applies it."""
