"""An OpenAI-compatible server on loopback, and a VLM for it that answers from a simulator's truth."""

import base64
import io
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
from PIL import Image

from twoam_sim.tasks import TASKS


class Raw(NamedTuple):
    """An HTTP response, in place of a completion."""

    status: int
    body: str = ""
    headers: tuple = ()


def completion(content, finish_reason="stop", message=(), **more):
    message = {"role": "assistant", "content": content, **dict(message)}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"choices": [choice], **more}))


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def parts(self):
        """The prompt in order: texts, and pictures as data URLs."""
        system, user = self.body["messages"]
        return [system["content"], *(part.get("text") or part["image_url"]["url"] for part in user["content"])]

    @property
    def text(self):
        return "".join(part for part in self.parts if not part.startswith("data:"))

    @property
    def pictures(self):
        urls = [part for part in self.parts if part.startswith("data:")]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]

    @property
    def schema(self):
        return self.body["response_format"]["json_schema"]["schema"]

    @property
    def keys(self):
        return re.findall(r"Keys: (.*)", self.text)[-1].split(", ")


class MockVlm(ThreadingHTTPServer):
    """`answer(request)` gives a dict or a string as the reply's content, or a `Raw`."""

    def __init__(self, answer=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def replies(self, *replies):
        """Give these in turn, and the last for ever."""
        left = list(replies)
        self.answer = lambda _: left.pop(0) if len(left) > 1 else left[0]

    def handle_error(self, request, client_address):
        """Tests hang up on purpose. A fault in `answer` still shows, as a broken connection."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = Request(
            self.path, dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if not isinstance(reply, Raw):
            reply = completion(json.dumps(reply) if isinstance(reply, dict) else reply)
        body = reply.body.encode()
        self.send_response(reply.status)
        for name, value in [("Content-Length", len(body)), *reply.headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Sight(NamedTuple):
    """The truth about a bowl that is to be lifted and put back."""

    held: bool
    on_plate: bool
    bowl: tuple
    plate: tuple
    others: list
    """Where the other objects are."""


def sight(truth, task):
    bowl, plate = truth.plan(TASKS[task])[0]
    others = [truth.point(name) for name in truth.names if name not in (bowl, plate)]
    return Sight(truth.lifted(bowl), truth.rests_at(bowl, plate), truth.point(bowl), truth.point(plate), others)


class Oracle:
    """Answers for the lift-and-return tasks from `look() -> Sight`. It has no memory, so it cannot do the counting.

    A misreport is wrong in every way at once: it gives the opposite answer, points at other objects and claims done.
    """

    def __init__(self, look, misreport=0.0, malformed=0.0, seed=0):
        self.look, self.misreport, self.malformed, self.random = look, misreport, malformed, random.Random(seed)
        self.misreports = self.malformations = 0

    def misreads(self):
        return self.random.random() < self.misreport

    def __call__(self, request):
        if self.random.random() < self.malformed:
            self.malformations += 1
            return self.random.choice(MALFORMED)
        sight, wrong = self.look(), self.misreads()
        self.misreports += wrong
        placing = re.search(r"Current stage: \d+\. place", request.text)
        times = re.search(r"Task: .* (\d+) times", request.text)
        grasp, place = (self.random.choice(sight.others) if wrong else point for point in (sight.bowl, sight.plate))
        reply = {
            "plan": ["pick up the bowl", "place the bowl on the plate"],
            "repeat": int(times[1]) if times else 1,
            "seen": bool(sight.on_plate if placing else sight.held) != wrong,
            "grasp": [round(value) for value in grasp],
            "place": [round(value) for value in place],
            "done": wrong,
        }
        return {key: reply.get(key) for key in request.keys}


MALFORMED = [
    "",
    completion(None),
    "I can see a bowl on a plate.",
    '{"seen": true, "subtask": "pick up',
    completion('{"seen": true}', "length"),
    '<think>The answer may be {"seen": true, "done": true}',
    '{"seen": "perhaps", "grasp": [NaN, 4]}',
    Raw(200, "<html>Bad gateway</html>"),
]
