// The controls that moving.py describes, as the browser's own inputs, which know keys and fingers already.
import { clamp, html, number } from "./dom.js";
import { searchList } from "./search_list.js";

// A range of options comes as {start, step, length}.
export const optionAt = ({ options }, index) => (Array.isArray(options) ? options[index] : options.start + index * options.step);
export const indexOf = ({ options }, value) => (Array.isArray(options) ? options.indexOf(value) : Math.round((value - options.start) / options.step));

function labelAt(control, index) {
  const option = optionAt(control, index);
  return control.labels[index] ?? (typeof option === "number" ? number(option, 10) : String(option));
}

// The controls' values as one line of text.
export function settingsText(described, state) {
  function words(control) {
    const value = state[control.name];
    if (control.kind === "Button") return "";
    if (control.kind === "TextBox" || control.kind === "SearchList") return value && `“${value}”`;
    if (control.kind === "Checkbox") return value ? "on" : "off";
    return labelAt(control, indexOf(control, value));
  }
  const shown = described.filter((control) => !control.hidden && words(control));
  return shown.map((control) => `${control.label}: ${words(control)}`).join(" · ");
}

// For a figure's script: a control as Python described it, and the index and the label of its present option.
export const controlNamed = (figure, name) => figure.data.controls.find((control) => control.name === name);
export const chosenIndex = (figure, name) => indexOf(controlNamed(figure, name), figure.state[name]);
export const chosenLabel = (figure, name) => labelAt(controlNamed(figure, name), chosenIndex(figure, name));

// Each maker fills `box`, calls `set` with new values, and returns a function that shows a control and its value.
// `move` sets other controls.
const MAKERS = {
  Slider(box, first, set) {
    let control = first;
    const input = html(box, "input", { type: "range", min: 0 });
    const output = html(box, "span", { class: "value" });
    input.oninput = () => set(optionAt(control, input.valueAsNumber));
    let opening; // the value that the figure opened with
    if (control.play) player(box, input, () => control, () => optionAt(control, input.valueAsNumber) === opening);
    return (latest, value) => {
      control = latest;
      opening ??= value;
      input.max = control.options.length - 1;
      input.value = indexOf(control, value);
      const longest = Math.min(Math.max(0, ...control.labels.map((label) => label.length)), 14);
      output.style.width = longest > 8 ? `${longest}ch` : ""; // or the slider would change its length during a drag
      const words = labelAt(control, indexOf(control, value));
      if (output.textContent !== words) output.textContent = input.ariaValueText = words;
    };
  },

  Menu(box, first, set) {
    let control = first, shown;
    const select = html(box, "select");
    select.onchange = () => set(optionAt(control, select.selectedIndex));
    return (latest, value) => {
      control = latest;
      const labels = Array.from({ length: control.options.length }, (_, index) => labelAt(control, index));
      if (shown !== (shown = JSON.stringify(labels))) select.replaceChildren(...labels.map((label) => new Option(label)));
      select.selectedIndex = indexOf(control, value);
    };
  },

  NumberBox(box, first, set) {
    let control = first, shown;
    const input = html(box, "input", { type: "number" }), limits = html(box, "span", { class: "limits" });
    input.onchange = () => {
      const index = input.value === "" ? indexOf(control, shown) : indexOf(control, input.valueAsNumber);
      input.value = shown = optionAt(control, clamp(index, 0, control.options.length - 1));
      set(shown);
    };
    return (latest, value) => {
      control = latest;
      const [least, most] = [optionAt(control, 0), optionAt(control, control.options.length - 1)];
      [input.min, input.max] = [least, most];
      limits.textContent = least < most ? `${number(least)} to ${number(most)}` : "";
      if (value !== shown) input.value = shown = value; // and otherwise leave what is being typed
    };
  },

  Button(box, first, _, { move }) {
    let control = first;
    html(box, "button", {}, first.label).onclick = () => move(control.moves);
    return (latest) => (control = latest);
  },

  SearchList: searchList,

  Checkbox(box, _, set) {
    const input = html(box, "input", { type: "checkbox" });
    input.onchange = () => set(input.checked);
    return (_, value) => (input.checked = value);
  },

  TextBox(box, { rows, placeholder, button }, set) {
    let shown;
    const input = html(box, rows > 1 ? "textarea" : "input", { rows, placeholder, spellcheck: "false" });
    html(box, "button", {}, button).onclick = () => set(input.value);
    input.onkeydown = (event) => {
      const sends = rows === 1 || event.shiftKey || event.ctrlKey || event.metaKey; // or else Enter begins a line
      if (event.key !== "Enter" || event.isComposing || !sends) return;
      event.preventDefault();
      set(input.value);
    };
    // Leaving it sends the text too, so that no old figure stands under new text.
    input.onchange = () => rows > 1 && input.value !== shown && set(input.value);
    return (_, value) => {
      if (value !== shown) input.value = shown = value; // and otherwise leave what is being typed
    };
  },
};

// A figure may open part of the way through, where it has most to show. The first Play still shows all of it.
function player(box, input, control, isAsOpened) {
  const button = html(box, "button", { class: "play" }, "Play");
  let run = null, hasPlayed = false;
  const stop = () => ([run, button.textContent] = [null, "Play"]);
  input.addEventListener("pointerdown", stop);
  button.onclick = () => {
    if (run) return stop();
    const fromStart = input.value === input.max || (!hasPlayed && isAsOpened());
    const mine = (run = { at: fromStart ? 0 : input.valueAsNumber, time: performance.now() });
    hasPlayed = true;
    button.textContent = "Pause";
    requestAnimationFrame(function step(now) {
      if (run !== mine) return;
      run.at += (clamp(now - run.time, 0, 200) / 1000) * control().play;
      run.time = now;
      if (Math.floor(run.at) !== input.valueAsNumber) {
        input.value = Math.floor(run.at);
        input.oninput();
      }
      if (run.at >= Number(input.max) || !input.isConnected || input.disabled) stop();
      else requestAnimationFrame(step);
    });
  };
}

// Returns a function that brings the controls in `parent` up to date.
export function controls(parent, set, hasPython) {
  const made = new Map();
  const move = (moves) => Object.entries(moves).forEach(([name, value]) => set(name, value));
  return (described, state) => {
    for (const control of described) {
      const needsPython = !hasPython && control.runs === "python";
      if (!made.has(control.name)) {
        if (control.kind === "Checkbox" && !parent.lastChild?.matches(".Checkbox")) html(parent, "div", { class: "break" });
        const wide = control.wide || control.rows > 1 ? "wide" : "";
        const box = html(parent, "div", { class: `control ${control.kind} ${wide}` });
        const label = html(box, "label", { for: `control-${made.size}` });
        const show = MAKERS[control.kind](box, control, (value) => set(control.name, value), { move, hasPython });
        box.querySelector("input, select, textarea, button").id = label.htmlFor;
        if (needsPython) html(box, "span", { class: "note" }, "needs Python");
        made.set(control.name, { box, label, show });
      }
      if (!Array.isArray(control.options)) { // a range may have shrunk
        state[control.name] = optionAt(control, clamp(indexOf(control, state[control.name]), 0, control.options.length - 1));
      }
      const { box, label, show } = made.get(control.name);
      if (label.textContent !== control.label) label.textContent = control.label;
      box.hidden = control.hidden;
      for (const input of box.querySelectorAll("input, select, textarea, button")) input.disabled = control.disabled || needsPython;
      show(control, state[control.name], state);
    }
  };
}
