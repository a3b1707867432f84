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

from support.eyes import is_hidden
from twoam_sim.scripted import subtask
from twoam_sim.tasks import CHEESE, TASKS, Goal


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
    """The truth about one move."""

    held: bool
    """In the gripper, and clear of the table."""
    on_plate: bool
    bowl: tuple | None
    plate: tuple | None
    others: list
    """Where the other objects are."""
    gripped: bool = False
    origin: tuple | None = None


def sight(truth, task, move=None):
    """Of the task's first move, unless another is given."""
    item, place = move or truth.plan(TASKS[task])[0]
    others = [truth.point(name) for name in truth.names if name not in (item, place)]
    under = next((truth.point(name) for name in truth.names if "plate" in name and truth.rests_at(item, name)), None)
    if is_hidden(truth, item):
        return Sight(False, False, None, truth.point(place), others)
    seen = truth.lifted(item), truth.rests_at(item, place)
    return Sight(*seen, truth.point(item), truth.point(place), others, truth.held == item, under)


def stage(do, say, **more):
    return {"do": do, "say": say, "at": None, "hidden": False} | more


class Oracle:
    """Answers for the lift-and-return tasks from `look() -> Sight`. It has no memory, so it cannot do the counting.

    A misreport is wrong in every way at once: it gives the opposite answers, points at other objects, claims done and
    doubts the plan.
    """

    def __init__(self, look, misreport=0.0, malformed=0.0, seed=0):
        self.look, self.misreport, self.malformed, self.random = look, misreport, malformed, random.Random(seed)
        self.misreports = self.malformations = 0

    def misreads(self):
        return self.random.random() < self.misreport

    def plan(self, request):
        times = re.search(r"Task: .* (\d+) times", request.text)
        stages = [stage("pick", "pick up the bowl"), stage("place", "place the bowl on the plate")]
        return stages, int(times[1]) if times else 1

    def sight(self, index):
        return self.look()

    def __call__(self, request):
        if self.random.random() < self.malformed:
            self.malformations += 1
            return self.random.choice(MALFORMED)
        current = re.search(r"Current stage: (\d+)", request.text)
        index = int(current[1]) - 1 if current else 0
        (stages, repeat), sight, wrong = self.plan(request), self.sight(index), self.misreads()
        self.misreports += wrong
        reply = {
            "plan": stages,
            "repeat": repeat,
            "seen": bool(sight.on_plate if index % 2 else sight.held) != wrong,
            "held": sight.gripped != wrong,
            "done": wrong,
            "replan": wrong,
        }
        for key, point in {"grasp": sight.bowl, "place": sight.plate, "origin": sight.origin}.items():
            point = self.random.choice(sight.others) if wrong else point
            reply[key] = point and [round(value) for value in point]
        return {key: reply.get(key) for key in request.keys}


class TaskOracle(Oracle):
    """For any LIBERO-Mem task. It cannot point to where something came from, nor see the cheese in a basket."""

    def __init__(self, truth, task, *faults):
        super().__init__(truth, *faults)
        self.task, moves = task, truth().plan(TASKS[task])
        self.moves, self.repeat = (moves[:1], len(moves)) if len(set(moves)) == 1 else (moves, 1)
        self.stages, known = [], {}
        for move in self.moves:
            pick = len(self.stages) + 1
            self.stages.append(stage("pick", subtask(move, Goal(item=move.item)), at=known.get(move.item)))
            if move.item not in known:
                known |= {move.item: f"object of {pick}", TASKS[task].scene.starts[move.item]: f"origin of {pick}"}
            say, hidden = subtask(move, Goal(place=move.place)), move.item == CHEESE
            self.stages.append(stage("place", say, at=known.get(move.place), hidden=hidden))
            known.setdefault(move.place, f"destination of {pick + 1}")

    def plan(self, request):
        return self.stages, self.repeat

    def sight(self, index):
        seen = sight(self.look(), self.task, self.moves[index // 2])
        return seen._replace(plate=None) if self.stages[index | 1]["at"] else seen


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
