// What a panel can do only in the browser: keep its snapshot in the notebook, and say when it waits for Python.

// JupyterLab forgets which output belongs to which display handle when the page is reloaded. The kernel can then
// no longer update the snapshot, so find that output in the notebook by the panel's name, and replace it here.
function storeSnapshot(model) {
  const cells = model.widget_manager?.context?.model?.cells; // only JupyterLab and Notebook 7 have these
  if (!cells || !model.get("snapshot")) return;
  const data = JSON.parse(model.get("snapshot"));
  const classes = `"llamalab-snapshot llamalab-${model.get("panel")}"`;
  for (const { outputs } of cells) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const stored = outputs.get(index).data["text/html"];
      if (stored?.includes(classes) && stored !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

// Python handles messages in order. So once it has echoed one that was sent after a click or a key, it has
// dealt with that too.
function showWaiting(model, el, signal) {
  let latest;
  el.ariaBusy = false;
  function used(event) {
    const panel = el.closest(".llamalab-live");
    const isMovingFigure = event.composedPath()[0] !== event.target; // figure.js knows which controls need Python
    const isDraft = event.target.matches?.(".llamalab-prompt input") && event.type !== "change"; // not sent yet
    if (!panel?.contains(event.target) || isMovingFigure || isDraft) return;
    el.ariaBusy = true;
    const message = (latest = Math.random());
    setTimeout(() => model.send({ message })); // after the control has sent its own
  }
  function echoed({ message }) {
    if (message === latest) el.ariaBusy = false;
  }
  for (const type of ["click", "input", "change", "keyup"]) document.addEventListener(type, used, { capture: true, signal });
  model.on("msg:custom", echoed);
  signal.addEventListener("abort", () => model.off("msg:custom", echoed));
}

export function render({ model, el }) {
  const listeners = new AbortController();
  showWaiting(model, el, listeners.signal);
  const store = () => storeSnapshot(model);
  model.on("change:snapshot", store);
  store(); // a reply may have gone on while the page was closed
  return () => {
    listeners.abort();
    model.off("change:snapshot", store);
  };
}
