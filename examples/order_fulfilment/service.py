"""A small stand-in for a shop's risk, payment and warehouse services: python service.py [PORT]

    GET, PUT  /risk/ORDER    the verdict, "approved" until it is set
    POST      /charges       needs an Idempotency-Key, and charges once for each
    GET       /charges[/KEY]
    POST      /dispatches    likewise
    GET       /dispatches[/KEY]

It keeps its books in shop.json, in the working folder.
"""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

BOOKS = Path("shop.json")


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        books, book, key = self.look_up()
        if book == "risk":
            self.reply(books["risk"].get(key, "approved"))
        else:
            self.reply(books.get(book, {}).get(key) if key else books.get(book))

    do_HEAD = do_GET

    def do_PUT(self):
        books, book, key = self.look_up()
        if book != "risk":
            return self.send_error(405)
        books["risk"][key] = self.body()
        self.save(books)
        self.reply(books["risk"][key])

    def do_POST(self):
        books, book, _ = self.look_up()
        key = self.headers["Idempotency-Key"]
        if book not in ("charges", "dispatches") or not key:
            return self.send_error(400)
        entry = books[book].setdefault(key, {"id": key, **self.body()})
        books["requests"].append(f"{book} {entry['order']}")
        self.save(books)
        self.reply(entry)

    def look_up(self):
        books = {"risk": {}, "charges": {}, "dispatches": {}, "requests": []}
        book, _, key = self.path.strip("/").partition("/")
        return json.loads(BOOKS.read_text()) if BOOKS.exists() else books, book, key

    def save(self, books):
        draft = BOOKS.with_suffix(".new")
        draft.write_text(json.dumps(books))
        draft.replace(BOOKS)

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, value):
        data = json.dumps(value).encode()
        self.send_response(404 if value is None else 200)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()[:16]}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8642), Shop).serve_forever()
