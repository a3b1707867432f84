// Input devices as readings. A reading has a dead-man's control, six axes in the operator's frame (along, then about,
// forward, left and up), and the names of the buttons that are down. The run decides whether it may move the arm.

const DEAD_ZONE = 0.12;
const CENTRED = [0, 0, 0, 0, 0, 0];

const deflection = (value) => Math.sign(value) * Math.min(1, Math.max(0, (Math.abs(value) - DEAD_ZONE) / (1 - DEAD_ZONE)));

// By position, so they lie the same on every layout. Each pair is an axis's positive key and its negative one.
const AXIS_KEYS = [["KeyW", "KeyS"], ["KeyA", "KeyD"], ["KeyR", "KeyF"], ["KeyL", "KeyJ"], ["KeyI", "KeyK"], ["KeyQ", "KeyE"]];
const BUTTON_KEYS = { KeyO: "open", KeyP: "close", KeyB: "hand_back" };

class Keyboard {
  help = "Hold Shift. W S forward and back, A D left and right, R F up and down; Q E turn, I K and J L tilt. O opens, P closes.";
  #down = new Set();
  #shift = false;
  #taps = [];

  async open(signal) {
    addEventListener("keydown", (event) => this.#key(event), { signal });
    addEventListener("keyup", (event) => this.#key(event), { signal });
    // No key comes up in a page that has lost the keyboard.
    for (const name of ["blur", "contextmenu", "focusin"]) addEventListener(name, () => this.#release(), { signal });
  }

  read() {
    const twist = AXIS_KEYS.map(([positive, negative]) => this.#down.has(positive) - this.#down.has(negative));
    return [{ name: "keyboard", enabled: this.#shift, twist, buttons: this.#taps.splice(0) }];
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches?.("input[type=text]")) return this.#release();
    const isDown = event.type === "keydown";
    // A repeat is of a key that went down somewhere else, or that has been released here on purpose.
    if (event.repeat) return;
    if (event.key === "Shift" && isDown) this.#shift = true;
    else if (this.#shift && !event.shiftKey) this.#release();
    if (isDown) this.#down.add(event.code);
    else this.#down.delete(event.code);
    if (isDown && event.code in BUTTON_KEYS) this.#taps.push(BUTTON_KEYS[event.code]);
  }

  #release() {
    this.#down.clear();
    this.#shift = false;
  }
}

// Indices are those of the W3C's standard gamepad, whose sticks are negative to the left and upwards.
const PAD_BUTTONS = { 0: "close", 1: "open", 3: "hand_back", 8: "hold" };

class Gamepads {
  help = "Press any button to connect. Hold the left bumper. The left stick moves, the right one lifts and turns, and the cross tilts. A closes, B opens, Back holds.";

  async open() {}

  read() {
    if (!document.hasFocus()) return []; // A browser may go on giving the last state that it saw.
    const pads = [...navigator.getGamepads()].filter((pad) => pad?.connected);
    if (pads.length && pads.every((pad) => pad.mapping !== "standard")) throw new Error("The browser does not know this gamepad's layout. Try another, or its X-input mode.");
    return pads.filter((pad) => pad.mapping === "standard").map(({ index, axes, buttons }) => {
      const down = (button) => buttons[button].pressed;
      const twist = [-axes[1], -axes[0], -axes[3], down(15) - down(14), down(12) - down(13), -axes[2]].map(deflection);
      return { name: `gamepad ${index + 1}`, enabled: down(4), twist, buttons: Object.keys(PAD_BUTTONS).filter(down).map((button) => PAD_BUTTONS[button]) };
    });
  }
}

const MULTI_AXIS = { usagePage: 0x01, usage: 0x08 };
const VENDORS = [0x256f, 0x046d]; // 3Dconnexion, and Logitech for its older models.
const FULL_SCALE = 350;
const SILENCE_MS = 200;

// Report 1 has three axes, or on wireless models all six, and report 2 the other three: little-endian int16, along
// and about right, towards the operator and down. Report 3 has a bit for each button.
class SpaceMouse {
  help = "Hold the left button, and push or twist the cap. The right button opens and closes the gripper.";
  #devices = [];
  #axes = [...CENTRED];
  #times = [...CENTRED];
  #buttons = 0;
  #openedAt = Infinity;

  async open(signal) {
    if (!navigator.hid) throw new Error("This browser has no WebHID. Use Chromium, Chrome or Edge for a SpaceMouse.");
    const chosen = await navigator.hid.requestDevice({ filters: VENDORS.map((vendorId) => ({ vendorId, ...MULTI_AXIS })) });
    this.#devices = chosen.filter(({ collections }) => collections.some(({ usagePage, usage }) => usagePage === MULTI_AXIS.usagePage && usage === MULTI_AXIS.usage));
    if (!this.#devices.length) throw new Error("No SpaceMouse was chosen.");
    navigator.hid.addEventListener("disconnect", ({ device }) => this.#devices.includes(device) && (this.#devices = []), { signal });
    for (const device of this.#devices) {
      device.addEventListener("inputreport", (event) => this.#report(event), { signal });
      if (!device.opened) await device.open().catch(() => Promise.reject(new Error("The SpaceMouse did not open. On Linux it needs a udev rule: see docs/teaching.md.")));
    }
    this.#openedAt = performance.now();
  }

  read() {
    const now = performance.now();
    if (!this.#devices.length) throw new Error("The SpaceMouse was unplugged. Plug it in, and choose it again.");
    if (now - this.#openedAt < SILENCE_MS) return []; // Only silence shows that it is centred.
    // A cap that is deflected keeps reporting. If it does not, the radio link has gone.
    const [x, y, z, rx, ry, rz] = this.#axes.map((value, axis) => (now - this.#times[axis] > SILENCE_MS ? 0 : deflection(value / FULL_SCALE)));
    return [{ name: "SpaceMouse", enabled: Boolean(this.#buttons & 1), twist: [-y, -x, -z, -ry, -rx, -rz], buttons: this.#buttons & 2 ? ["toggle"] : [] }];
  }

  #report({ reportId, data }) {
    if (reportId === 3) this.#buttons = data.getUint8(0);
    if (reportId !== 1 && reportId !== 2) return;
    const first = reportId === 1 ? 0 : 3;
    for (let axis = first; axis < 6 && 2 * (axis - first + 1) <= data.byteLength; axis++) {
      this.#axes[axis] = data.getInt16(2 * (axis - first), true);
      this.#times[axis] = performance.now();
    }
  }
}

export const DEVICES = { keyboard: Keyboard, gamepad: Gamepads, spacemouse: SpaceMouse };
