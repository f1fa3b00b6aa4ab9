// Put a figure on the page, and feed it: from the kernel (`live`), or from a saved run (`saved`).
/* global STYLES */ // figure.css, which pages.py puts in front
import { controls, indexOf, settingsText } from "./controls.js";
import { html, isDark } from "./dom.js";
import { photograph } from "./photo.js";
import { Figure } from "./stage.js";

const TYPED = {
  uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array,
  uint32: Uint32Array, int32: Int32Array, float32: Float32Array, float64: Float64Array,
};
const UNDER_WAY = 3; // the journey to the kernel and back takes longer than its work
const PAUSE = 200; // milliseconds without a change, after which Python hears of those that it need not answer
const REST = 600; // milliseconds without a change, after which the snapshot is taken

function bytes(base64) {
  const letters = atob(base64), result = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) result[i] = letters.charCodeAt(i);
  return result;
}

function nested(flat, [length, ...rest]) {
  const size = flat.length / length;
  return rest.length ? Array.from({ length }, (_, i) => nested(flat.subarray(i * size, (i + 1) * size), rest)) : flat;
}

// The reverse of `as_json` in pages.py.
function parse(json) {
  return JSON.parse(json, (_, value) => (value?.base64 === undefined ? value : nested(new TYPED[value.dtype](bytes(value.base64).buffer), value.shape)));
}

// The shadow root keeps the page's styles, and MathJax, away from the figure.
function mount(host, draw, { hasPython, changed, drawn }) {
  const shadow = host.attachShadow({ mode: "open" });
  html(shadow, "style", {}, STYLES);
  const root = html(shadow, "div", { class: "figure" });
  const set = (name, value) => {
    const { runs } = figure.data.controls.find((control) => control.name === name);
    figure.state[name] = value;
    changed(name, value, runs);
    refresh(runs === "browser" || !hasPython); // otherwise there is nothing new to draw until Python answers
  };
  const showControls = controls(html(root, "div", { class: "controls" }), set, hasPython);
  if (hasPython) html(html(root, "div", { class: "waiting" }), "span", {}, "Waiting for Python…");
  const figure = new Figure(root, set);
  let asked = false, outdated = false;
  function refresh(stageToo = true) {
    outdated ||= stageToo;
    if (asked) return;
    asked = true;
    requestAnimationFrame(() => {
      asked = false;
      showControls(figure.data.controls, figure.state);
      if (outdated) figure.redraw(draw);
      outdated = false;
      drawn?.();
    });
  }
  const sizes = new ResizeObserver(() => root.clientWidth === figure.width || refresh());
  sizes.observe(root);
  // JupyterLab, Colab and the book each name their theme in an attribute. A bare page follows the system's.
  const retheme = () => isDark(root) === figure.dark || refresh();
  const themes = new MutationObserver(retheme), system = matchMedia("(prefers-color-scheme: dark)");
  for (const element of [document.documentElement, document.body]) themes.observe(element, { attributes: true });
  system.onchange = retheme;
  function remove() {
    sizes.disconnect();
    themes.disconnect();
    system.onchange = null;
  }
  return { figure, root, refresh, remove };
}

// Only a few requests are under way at once. Changes made meanwhile go together in the next, so a drag never queues up.
export function live({ model, el }, draw) {
  const sent = [];
  let waiting = {}, timer, pause;
  function ask() {
    if (sent.length >= UNDER_WAY || !Object.keys(waiting).length) return;
    sent.push({ request: String(Math.random()), changes: waiting });
    model.send(sent.at(-1));
    waiting = {};
  }
  function changed(name, value, runs) {
    delete waiting[name]; // Python takes them in the order in which they were last made
    waiting[name] = value;
    clearTimeout(pause);
    if (runs === "browser") pause = setTimeout(ask, PAUSE);
    else ask();
    markIfStale();
  }
  // The drawing is stale for as long as Python has not answered a control that needs it. figure.css shows that.
  function markIfStale() {
    const unanswered = Object.assign({}, waiting, ...sent.map(({ changes }) => changes));
    root.ariaBusy = figure.data.controls.some(({ name, runs }) => runs !== "browser" && name in unanswered);
  }
  function drawn() {
    clearTimeout(timer);
    timer = setTimeout(async () => {
      if (!root.clientWidth || figure.data.refused || root.ariaBusy === "true") return;
      const settings = settingsText(figure.data.controls, figure.state);
      model.send({}, undefined, [await photograph(root, STYLES, settings)]);
    }, REST);
  }
  const { figure, root, refresh, remove } = mount(html(el, "div"), draw, { hasPython: true, changed, drawn });

  let frame;
  function answered() {
    const reply = JSON.parse(model.get("reply"));
    if (frame !== (frame = model.get("frame"))) figure.data = parse(frame);
    sent.splice(0, sent.findIndex(({ request }) => request === reply.request) + 1);
    figure.state = Object.assign(reply.state, ...sent.map(({ changes }) => changes), waiting);
    ask();
    markIfStale();
    refresh();
  }
  model.on("change:reply", answered);
  answered();
  return () => {
    model.off("change:reply", answered);
    remove();
    [timer, pause].forEach(clearTimeout);
  };
}

export async function saved(host, draw) {
  const packed = new Blob([bytes(host.dataset.llamalab)]);
  delete host.dataset.llamalab;
  const { state, frames, parts } = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const parsed = [];
  const part = (index) => (parsed[index] ??= parse(parts[index]));
  const ahead = part(frames[0].controls).filter((control) => control.runs === "ahead");
  function changed() {
    const index = ahead.reduce((sum, control) => sum * control.options.length + indexOf(control, state[control.name]), 0);
    figure.data = Object.fromEntries(Object.entries(frames[index]).map(([name, at]) => [name, part(at)]));
  }
  const { figure, refresh } = mount(host, draw, { hasPython: false, changed });
  figure.state = state;
  changed();
  refresh();
}
