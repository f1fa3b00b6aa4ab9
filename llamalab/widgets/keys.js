// The things about keys that cannot wait for the kernel. `this` is an element inside a panel.
const panel = this.closest(".llamalab-live");

// A moving figure's controls are in a shadow root, where `event.target` does not reach.
const isTyping = (event) => event.composedPath()[0].matches("textarea, input:not([type=range], [type=checkbox])");
const hasCommandKey = (event) => event.ctrlKey || event.metaKey;

// To JupyterLab, a key pressed on a list or a button is a command: Down goes to the next cell, and X cuts this one.
// A text box keeps its shortcuts too. Shift+Enter would run the cell again, and so throw the text away.
panel.onkeydown = (event) => {
  const isShortcut = hasCommandKey(event) || (event.shiftKey && event.key === "Enter");
  const isForJupyter = event.key === "Escape" || (isShortcut && !isTyping(event));
  if (!isForJupyter) event.stopPropagation();
};

// Ctrl+S must save the notebook even from a text box, though ipywidgets lets no key out of one.
function save(event) {
  if (!isTyping(event) || !hasCommandKey(event) || event.altKey || event.key.toLowerCase() !== "s") return;
  event.preventDefault();
  panel.dispatchEvent(new KeyboardEvent("keydown", event));
}
panel.addEventListener("keydown", save, { capture: true });

// Enter empties a prompt's box at once. If the kernel did that, it would wipe what had been typed meanwhile.
function send(event) {
  const [box, outbox] = event.target.closest(".llamalab-prompt")?.querySelectorAll("input") ?? [];
  if (event.target !== box || event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  if (!box.value.trim()) return;
  outbox.value = `${event.timeStamp} ${box.value}`; // with the time, the same words again are still a change
  box.value = "";
  for (const input of [box, outbox]) input.dispatchEvent(new Event("change", { bubbles: true }));
}
panel.addEventListener("keydown", send, { capture: true });
