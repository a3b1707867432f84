// Text from the runtime or a model reaches the page through textContent only. The server's policy forbids the rest.

const HINTS = ["grasp", "place", "move"];
const MODES = { moving: "Moving", waiting: "Waiting", held: "Held", done: "Done", fault: "Fault", gone: "No connection" };
const STEPS = { x: "step passed", ">": "step current", " ": "step" };
const STALE = "The pictures are old and the buttons do nothing. To stop the arm, use its own stop button.";
const HISTORY = 100;

const $ = (id) => document.getElementById(id);
const histories = { rate_hz: [], policy_ms: [], agent_ms: [] };
const listed = new Map();
let status = null;
let steps = []; // The operator's commands in force, the current one first.
let draft = {}; // Points that were clicked and not yet sent.
let noticeUntil = 0;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Rewriting equal text would drop the operator's selection, and make a screen reader repeat it.
function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function list(id, lines, item) {
  if (listed.get(id) !== lines.join("\n")) $(id).replaceChildren(...lines.map(item));
  listed.set(id, lines.join("\n"));
}

function banner(text) {
  write("banner", text);
  $("banner").hidden = !text;
}

function adoptToken() {
  if (location.hash.length > 1) sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, "", "/"); // Keep it off a shared screen.
}

function request(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  return fetch(path, { headers, signal: AbortSignal.timeout(2000), ...post });
}

async function send(body) {
  const response = await request("/input", body).catch(() => null);
  if (response?.ok) return true;
  banner(response ? await response.text() : "The console did not answer, so that may not have been sent.");
  noticeUntil = Date.now() + 4000;
  return false;
}

function showMode(mode, reason) {
  document.body.dataset.mode = mode;
  document.title = `${MODES[mode]} · twoam`;
  write("mode", MODES[mode]);
  write("reason", reason);
  $("reason").title = reason;
  $("resume").disabled = mode !== "held";
  $("reset").disabled = $("home").disabled = mode === "moving" || mode === "gone";
}

function showGone(reason) {
  showMode("gone", "");
  banner(reason);
}

function showMarkers() {
  const markers = (command, style) =>
    HINTS.filter((hint) => command?.[hint]).map((hint) => {
      const marker = element("div", `marker ${hint} ${style}`, element("span", "", hint));
      [marker.style.left, marker.style.top] = command[hint].map((value) => `${value / 10}%`);
      return marker;
    });
  $("markers").replaceChildren(...markers(status?.command, "live"), ...markers({ ...steps[1], ...draft }, "planned"));
}

function showDraft() {
  const text = $("text").value.trim();
  const empty = !text && !Object.keys(draft).length;
  for (const hint of HINTS) write(hint, draft[hint]?.join(", ") ?? "not set");
  let advice = "Sent as it is, and repeated until you change it.";
  if (empty) advice = "Click an object in the agent view, then where it should go. Or type a subtask.";
  else if (draft.grasp && draft.place && !draft.move && !text) advice = "Sent in two steps: pick, then place.";
  write("advice", advice);
  $("send").disabled = empty;
  showMarkers();
}

function clearDraft() {
  draft = {};
  $("steer").reset();
  showDraft();
}

function showMeter(id, value) {
  $(id).querySelector("b").textContent = value === null ? "–" : value.toFixed(value < 100 ? 1 : 0);
  if (value === null) return;
  const values = (histories[id] = [...histories[id], value].slice(-HISTORY));
  const top = Math.max(...values, 1e-3) * 1.25;
  const points = values.map((v, i) => `${(100 * i) / Math.max(1, values.length - 1)},${23 - (22 * v) / top}`);
  $(id).querySelector("polyline").setAttribute("points", points.join(" "));
}

function describe(command) {
  if (!command) return status.mode === "done" ? "The task is done" : "No command";
  return command.subtask ?? HINTS.filter((hint) => command[hint]).map((hint) => `${hint} at ${command[hint].map(Math.round).join(", ")}`).join(" · ");
}

function showViews() {
  const [[, agentView], ...others] = status.views;
  $("agent_view").src = `data:image/jpeg;base64,${agentView}`;
  if ($("views").children.length !== others.length) $("views").replaceChildren(...others.map(() => $("view").content.cloneNode(true)));
  others.forEach(([name, picture], index) => {
    const [image, label] = $("views").children[index].children;
    image.alt = label.textContent = name.replaceAll("_", " ");
    image.src = `data:image/jpeg;base64,${picture}`;
  });
}

function showStatus() {
  showViews();
  const operator = status.overruled || !status.has_agent;
  write("source", operator ? "Operator" : "Agent");
  $("source").classList.toggle("operator", operator);
  write("subtask", describe(status.command));
  write("instruction", status.instruction);
  write("steer-title", status.has_agent ? "Overrule the Agent" : "Command the arm");
  write("release", status.has_agent ? "Hand back" : "End");
  $("release").disabled = !steps.length;
  if (status.state) {
    const position = [..."xyz"].map((axis, i) => `${axis} ${Math.round(1000 * status.state[i])}`).join("   ");
    write("pose", `${position} mm   ·   ${Math.round(100 * status.state[7])}% closed`);
  }

  const tally = /^(\d+) of (\d+)/.exec(status.memory[0] ?? "");
  $("progress").hidden = !tally;
  if (tally) Object.assign($("progress"), { max: Math.max(1, tally[2]), value: tally[1] });
  $("memory").dataset.empty = status.has_agent ? "The Agent has reported nothing yet." : "You are the only Agent.";
  list("memory", status.memory, (line) => {
    const step = /^\[([x> ])\] (.*)/.exec(line);
    return step ? element("li", STEPS[step[1]], step[2]) : element("li", "", line);
  });
  list("events", [...status.events].reverse(), (line) => element("li", /\bfault:/.test(line) ? "fault" : "", line));
  for (const id in histories) showMeter(id, status[id]);
  showMarkers();
}

// Each request waits at the server for the next status. A timer would be throttled in a background tab.
async function follow() {
  for (let after = 0; ; ) {
    try {
      const response = await request(`/state?after=${after}`);
      if (!response.ok) throw new RangeError("This link is for another run. Open the one that twoam-run printed.");
      const page = await response.json();
      ({ serial: after, steps } = page);
      if (page.status) {
        if (status && status.episode !== page.status.episode) clearDraft();
        status = page.status;
        showStatus();
      }
      if (!page.live) {
        showGone(status ? `The runtime has stopped answering. ${STALE}` : "Waiting for the runtime to start.");
        continue;
      }
      showMode(status.mode, status.reason);
      if (Date.now() > noticeUntil) banner("");
    } catch (error) {
      showGone(error instanceof RangeError ? error.message : `The run has ended, or its console is restarting. ${STALE}`);
      after = 0;
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }
}

for (const button of ["hold", "resume", "reset", "home"]) $(button).onclick = () => send({ type: "press", button });
addEventListener("keydown", (event) => event.key === "Escape" && $("hold").click());
addEventListener("hashchange", adoptToken);

$("picture").onclick = (event) => {
  const box = $("agent_view").getBoundingClientRect();
  const scaled = (offset, length) => Math.min(1000, Math.max(0, Math.round((1000 * offset) / length)));
  const tool = $("steer").elements.tool;
  draft[tool.value] = [scaled(event.clientX - box.left, box.width), scaled(event.clientY - box.top, box.height)];
  if (tool.value === "grasp") tool.value = "place";
  showDraft();
  $("text").focus({ preventScroll: true }); // So that Enter sends.
};
$("text").oninput = showDraft;
$("clear").onclick = clearDraft;
$("release").onclick = () => send({ type: "overrule", episode: status.episode, command: null });
$("steer").onsubmit = async (event) => {
  event.preventDefault();
  const command = { ...draft, subtask: $("text").value.trim() || null };
  if (await send({ type: "overrule", episode: status?.episode ?? "", command })) clearDraft();
};

adoptToken();
showDraft();
follow();
