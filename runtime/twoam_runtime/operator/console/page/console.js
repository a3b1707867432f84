// Text from the runtime or a model reaches the page through textContent only. The server's policy forbids the rest.

import { DEVICES } from "/devices.js";

const HINTS = ["grasp", "place", "move"];
const MODES = {
  moving: "Moving", still: "Still", waiting: "Waiting", held: "Held", done: "Done", ended: "Ended", fault: "Fault",
  over: "Run ended", gone: "No connection",
};
const NEXT = {
  still: "Give another command, or press Hold.",
  waiting: "The arm goes on by itself when that changes.",
  held: "Press Resume to let the arm move.",
  done: "Press Reset for a new episode. If the task is not done, correct the count or give a command.",
  ended: "Press Reset for a new episode, or close this tab to end the run.",
  fault: "Remove the cause, then press Clear fault. The count is kept.",
  over: "The arm has been stopped. You can close this tab.",
};
const STEPS = { x: "step passed", ">": "step current", " ": "step" };
const STALE = "The pictures are old and the buttons do nothing. To stop the arm, use its own stop button.";
const HISTORY = 100;
const OUTCOMES = ["success", "failure", "discarded"];
const DRIVERS = { teaching: "you are teaching", guiding: "you are guiding the arm by hand", correction: "you are correcting the policy" };
const REPORT_MS = 30;
const TAB = Math.random().toString(36).slice(2, 6); // The keyboards of two tabs are two devices.

const $ = (id) => document.getElementById(id);
const histories = { rate_hz: [], policy_ms: [], agent_ms: [] };
const listed = new Map();
let status = null;
let steps = []; // The operator's commands in force, the current one first.
let draft = {}; // Points that were clicked and not yet sent.
let draftCount = null; // A count that was chosen and not yet sent.
let taskIsDraft = false; // A task has been typed and not yet sent.
let unplug = new AbortController();
let noticeUntil = 0;
let statusAt = 0;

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
  if (listed.get(id) !== JSON.stringify(lines)) $(id).replaceChildren(...lines.map(item));
  listed.set(id, JSON.stringify(lines));
}

function banner(text) {
  write("banner", text);
  $("banner").hidden = !text;
}

function adoptToken() {
  if (location.hash.length > 1) sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, "", "/"); // Keep it off a shared screen.
}

// A tab that was opened from the address bar has no token of its own, and takes the last one that was accepted.
const token = () => sessionStorage.token ?? localStorage.token;

function request(path, body) {
  const headers = { Authorization: `Bearer ${token()}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  return fetch(path, { headers, signal: AbortSignal.timeout(2000), ...post });
}

async function send(body) {
  const response = await request("/input", body).catch(() => null);
  if (response?.ok) return true;
  notice(response ? await response.text() : "The console did not answer, so that may not have been sent.");
  return false;
}

function notice(text) {
  banner(text);
  noticeUntil = Date.now() + 4000;
}

function showMode(mode, reason, next, lasted = "") {
  document.body.dataset.mode = mode;
  document.title = `${MODES[mode]} · twoam`;
  write("mode", MODES[mode]);
  write("reason", reason);
  write("lasted", lasted);
  write("next", next);
  $("clear-fault").disabled = mode !== "fault";
  $("resume").disabled = mode !== "held" && !(mode === "waiting" && status.asked);
  $("hold").disabled = mode === "over";
  $("reset").disabled = ["moving", "over", "gone"].includes(mode);
  $("home").disabled = $("reset").disabled || mode === "fault";
  $("start").disabled = ["fault", "over", "gone"].includes(mode) || Boolean(status.trial?.running);
}

function showState() {
  const { mode, mode_s, result, has_agent } = status;
  let [reason, next] = [status.reason, NEXT[mode] ?? ""];
  if (mode === "moving") reason = `following ${status.overruled || !has_agent ? "your" : "the Agent's"} command`;
  if (mode === "still") reason = "the command is in force, and the arm is not moving";
  if (mode === "ended" || mode === "over") reason = [result, reason].filter(Boolean).join("; ");
  if (mode === "waiting" && status.asked) next = "The arm stays until you press Resume. You can also give a command.";
  if (mode === "waiting" && (steps[0] === "wait" || !(has_agent || steps.length)))
    next = has_agent ? "Give another command, or press Hand back." : "Click in the agent view, or type a subtask.";
  if (status.control !== "policy" && ["moving", "still", "waiting"].includes(mode)) {
    reason = DRIVERS[status.driver] ?? reason;
    next = status.control === "taken_over" ? "The policy waits until you press Hand back." : "Mark the trial when it is over.";
    if (status.control === "teaching" && !$("teach").elements.device.value) next = "Choose an input device under Teach.";
  }
  if (status.trial && !status.trial.running && mode === "held") next = "Press Start for the next trial, or Resume to move the arm outside one.";
  showMode(mode, reason, next, mode === "waiting" && mode_s >= 2 ? `(${Math.floor(mode_s)} s)` : "");
}

function showGone(reason) {
  showMode("gone", reason, status ? STALE : "");
  if (status) showAges(true);
}

// Once statuses have stopped, every picture grows old.
function showAges(stopped = false) {
  const silence = stopped ? (performance.now() - statusAt) / 1000 : 0;
  const views = [$("picture"), ...$("views").children];
  status.views.forEach(([name], index) => {
    const age = (status.stale_s[name] ?? 0) + silence;
    views[index].classList.toggle("stale", age > 0);
    views[index].querySelector(".age").textContent = age > 0 ? `Not live: ${age.toFixed(age < 10 ? 1 : 0)} s old` : "";
  });
}

function showCount() {
  const { count } = status;
  $("count").hidden = !count;
  if (!count || draftCount === count.done) draftCount = null;
  const tally = /^(\d+) of (\d+)/.exec(status.memory[0] ?? ""); // An Agent that gives no count may still write one.
  const [done, total] = count ? [count.done, count.total] : (tally?.slice(1) ?? []);
  $("progress").hidden = total === undefined;
  if (total !== undefined) Object.assign($("progress"), { max: Math.max(1, total), value: done });
  if (!count) return;
  const shown = draftCount ?? done;
  write("done", `${shown} of ${total}`);
  $("done").classList.toggle("planned", draftCount !== null);
  $("fewer").disabled = shown <= 0;
  $("more").disabled = shown >= total;
  $("correct").disabled = draftCount === null;
}

function changeCount(change) {
  draftCount = (draftCount ?? status.count.done) + change;
  showCount();
}

function showMarkers() {
  const markers = (command, style) =>
    HINTS.filter((hint) => command?.[hint]).map((hint) => {
      const marker = element("div", `marker ${hint} ${style}`, element("span", "", hint));
      [marker.style.left, marker.style.top] = command[hint].map((value) => `${value / 10}%`);
      return marker;
    });
  $("markers").replaceChildren(...markers(status?.command, "live"), ...markers({ place: steps[1]?.place, ...draft }, "planned"));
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
  const [[camera, agentView], ...others] = status.views;
  write("camera", camera === "agent_view" ? "Agent view" : `${camera.replaceAll("_", " ")} · agent view`);
  $("agent_view").src = `data:image/jpeg;base64,${agentView}`;
  if ($("views").children.length !== others.length) $("views").replaceChildren(...others.map(() => $("view").content.cloneNode(true)));
  others.forEach(([name, picture], index) => {
    const [image, label] = $("views").children[index].children;
    image.alt = label.textContent = name.replaceAll("_", " ");
    image.src = `data:image/jpeg;base64,${picture}`;
  });
}

function showTrial() {
  const { trial, score } = status;
  const verdict = trial?.running ? "running" : trial?.outcome === "unmarked" ? "unmarked" : `${trial?.outcome}, ${status.saving}`;
  write("trial", trial ? `Trial ${trial.number}: ${verdict}` : "Trials");
  if (!taskIsDraft && $("task").value !== status.next_task) $("task").value = status.next_task;
  taskIsDraft &&= $("task").value.trim() !== status.next_task;
  $("note").disabled = !trial;
  for (const outcome of OUTCOMES) Object.assign($(outcome), { disabled: !trial, ariaPressed: trial?.outcome === outcome });
  $("score").hidden = !score;
  write("score", score);
}

function showControl() {
  const hasPolicy = ["policy", "taken_over"].includes(status.control);
  write("teach-title", hasPolicy ? "Take over" : "Teach");
  $("steer").hidden = !hasPolicy;
  $("devices").hidden = status.control === "guiding";
  $("hand_back").hidden = status.control !== "taken_over";
}

function showStatus() {
  showTrial();
  showControl();
  showViews();
  showAges();
  showCount();
  const operator = status.overruled || !status.has_agent || status.control !== "policy";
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
  } else write("pose", status.mode === "fault" ? "The arm is stopped" : "No current reading of the arm");

  $("result").hidden = !status.result;
  write("result", status.result ?? "");
  write("limited", status.limited && `Ticks that a limit changed: ${status.limited}`);
  $("memory").dataset.empty = status.has_agent ? "The Agent has reported nothing yet." : "You are the only Agent.";
  list("memory", status.memory, (line) => {
    const step = /^\[([x> ])\] (.*)/.exec(line);
    return step ? element("li", STEPS[step[1]], step[2]) : element("li", "", line);
  });
  list("events", [...status.events].reverse(), ({ time_s, kind, text }) => {
    const time = element("time", "", new Date(1000 * time_s).toLocaleTimeString([], { hour12: false }));
    return element("li", kind === "fault" ? kind : "", time, `${kind}: ${text}`);
  });
  for (const id in histories) showMeter(id, status[id]);
  showMarkers();
}

// Each request waits at the server for the next status. A timer would be throttled in a background tab.
async function follow() {
  for (let after = 0; ; ) {
    try {
      const response = await request(`/state?after=${after}`);
      if (!response.ok) throw new RangeError(`${token() ? "This link is for another run." : "This address lacks the run's token."} Open the link that twoam-run printed.`);
      if (localStorage.token !== token()) localStorage.token = token();
      const page = await response.json();
      ({ serial: after, steps } = page);
      if (page.status) {
        if (status && status.episode !== page.status.episode) {
          clearDraft();
          draftCount = null;
        }
        // The runtime leaves out what is at its default.
        if (page.status.trial) page.status.trial = { running: true, outcome: "unmarked", ...page.status.trial };
        if (status?.trial?.number !== page.status.trial?.number) $("note").value = "";
        [status, statusAt] = [page.status, performance.now()];
        showStatus();
      }
      if (page.live || status?.mode === "over") showState();
      else showGone(status ? "The runtime has stopped answering." : "Waiting for the runtime to start.");
      if (Date.now() > noticeUntil) banner("");
    } catch (error) {
      if (error instanceof RangeError) showGone(error.message);
      else if (status?.mode === "over") showAges(true);
      else showGone("The console is restarting, or the run was killed.");
      after = 0;
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }
}

function press(button) {
  if (button === "toggle") button = (status.grip ?? status.state?.[7]) > 0.05 ? "open" : "close";
  return send({ type: "press", button });
}

// One report is in flight at a time, so none overtakes another. When they stop, for any reason, the run stops the arm.
async function report(device, signal) {
  for (let before = new Map(); !signal.aborted; await new Promise((resolve) => setTimeout(resolve, REPORT_MS))) {
    const readings = document.hidden ? [] : device.read();
    for (const { name, enabled, twist, buttons } of readings) {
      // A button that is down when its device first shows was pressed to wake it, or by accident.
      for (const button of buttons) if (before.get(name)?.includes(button) === false) press(button);
      await send({ type: "jog", device: `${name} (tab ${TAB})`, enabled, twist: twist.map((value) => value * $("speed").value) });
    }
    before = new Map(readings.map(({ name, buttons }) => [name, buttons]));
  }
}

async function chooseDevice() {
  unplug.abort();
  const { signal } = (unplug = new AbortController());
  const kind = $("teach").elements.device.value;
  $("device-help").hidden = $("speed-row").hidden = !kind;
  if (!kind) return;
  const device = new DEVICES[kind]();
  write("device-help", device.help);
  try {
    await device.open(signal);
    await report(device, signal);
  } catch (error) {
    if (signal.aborted) return;
    notice(error.message);
    $("teach").elements.device.value = "";
    chooseDevice();
  }
}

const sendTask = async () => !taskIsDraft || send({ type: "task", instruction: $("task").value.trim() });
const mark = (outcome, note) => send({ type: "mark", outcome, note, number: status.trial.number });

for (const button of ["hold", "resume", "reset", "home", "open", "close", "hand_back"]) $(button).onclick = () => press(button);
$("clear-fault").onclick = () => press("clear");
$("devices").onchange = chooseDevice;
$("task").oninput = () => (taskIsDraft = true);
$("next-task").onsubmit = (event) => {
  event.preventDefault();
  sendTask();
};
$("start").onclick = async () => (await sendTask()) && press("start");
for (const outcome of OUTCOMES) $(outcome).onclick = () => mark(outcome, $("note").value.trim() || null);
$("noting").onsubmit = (event) => {
  event.preventDefault();
  mark(null, $("note").value.trim());
};
$("fewer").onclick = () => changeCount(-1);
$("more").onclick = () => changeCount(1);
$("count").onsubmit = async (event) => {
  event.preventDefault();
  if (await send({ type: "count", episode: status.episode, done: draftCount })) draftCount = null;
};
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
$("teach").reset(); // A browser may restore the choice of a device that nobody has opened.
showDraft();
follow();
