"""Just enough of wandb's service for its client, on the loopback interface."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = 0
"""In place of a status: the connection is closed with no answer."""


class Server(ThreadingHTTPServer):
    """`failing(operation, text)` gives the status that a request fails with, or None."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.failing = lambda operation, text: None
        self.received, self.runs, self.exit_codes = [], {}, {}
        self.lines = defaultdict(dict)

    def environment(self, home):
        """Keeps wandb from the real service, and from the user's own login."""
        folders = {f"WANDB_{kind}_DIR": str(home / kind.lower()) for kind in ("CONFIG", "CACHE", "DATA")}
        service = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false"}
        return folders | service | {"HOME": str(home)}

    def history(self, run):
        return [json.loads(line) for _, line in sorted(self.lines[run].items())]

    def handle_error(self, request, client_address):
        """A client that gives up closes its connection."""

    def graphql(self, operation, variables):
        name = variables.get("name") or variables.get("run") or variables.get("id")
        if operation == "UpsertBucket":
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"name": run.get("project"), "entity": {"name": "someone"}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.lines[name])}}}
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self._resumed(name) if name in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload/{file}"} for file in variables["files"]]
            return {"createRunFiles": {"runID": name, "uploadHeaders": [], "files": files}}
        if operation.startswith("UpsertView"):
            return {"upsertView": {"view": {"id": "view", "name": name}, "inserted": True}}
        viewer = {"id": "1", "entity": "someone", "username": "someone", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def file_stream(self, run, sent):
        """A line replaces the one at its offset."""
        if history := sent.get("files", {}).get("wandb-history.jsonl"):
            self.lines[run] |= dict(enumerate(history["content"], history["offset"]))
        if sent.get("complete"):
            self.exit_codes[run] = sent.get("exitcode", 0)
        return {}

    def _resumed(self, name):
        lines = [line for _, line in sorted(self.lines[name].items())]
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        return {"id": name, "name": name, "wandbConfig": '{"t": 1}'} | counts | tails


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).decode(errors="replace")
        operation = self.path.rpartition("/")[2]
        if operation == "graphql":
            operation = re.search(r"(?:query|mutation)\s*(\w*)", json.loads(text)["query"])[1]
        self.server.received.append(request := f"{self.path} {operation}\n{self.headers}{text}")
        if (status := self.server.failing(operation, request)) is not None:
            answer = {"errors": [{"message": self.responses.get(status, [""])[0]}]}
        elif self.path == "/graphql":
            answer = {"data": self.server.graphql(operation, json.loads(text).get("variables") or {})}
        else:
            answer = operation == "file_stream" and self.server.file_stream(self.path.split("/")[-2], json.loads(text))
        if status != HANG_UP:
            self.send_response(status or 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
