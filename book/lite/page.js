// What the site adds to JupyterLite's page: an Interrupt button that works, a message if Python cannot start,
// an address that opens the same lesson again, and a dependable way from Python to the learner's files.

const INTERRUPTS = ["notebook:interrupt-kernel", "kernelmenu:interrupt", "console:interrupt-kernel"];
const FILES_PLUGIN = "@jupyterlite/application-extension:service-worker-manager";
const SERVICE_WORKER_TIMEOUT_MS = 60_000;

while (!window.jupyterapp) await new Promise((resolve) => setTimeout(resolve, 100));
const { commands, pluginRegistry, serviceManager, shell, started } = window.jupyterapp;

const runningCells = new Map(); // by session, the address that a kernel's cell watches: see kernel.js
new BroadcastChannel("llamalab").onmessage = ({ data }) => {
  if (data.address) {
    runningCells.set(data.session, data.address);
  } else {
    const message = `Python could not start. Check your connection, and reload the page. ${data.failure}`;
    commands.execute("apputils:notify", { message, type: "error", options: { autoClose: false } });
  }
};

commands.commandExecuted.connect((_, { id }) => {
  if (!INTERRUPTS.includes(id)) return;
  const address = runningCells.get(shell.currentWidget?.sessionContext?.session?.kernel?.clientId);
  if (address) URL.revokeObjectURL(address);
});

// JupyterLite takes the lesson's name out of the address as it opens it, so a reload would show no lesson.
function showPathInAddress() {
  const path = shell.currentWidget?.context?.path;
  if (path) history.replaceState(null, "", `?${new URLSearchParams({ path })}`);
}
shell.currentChanged.connect(() => {
  shell.currentWidget?.context?.ready.then(showPathInAddress);
  shell.currentWidget?.context?.pathChanged.connect(showPathInAddress);
});

// Ask the browser not to clear the learner's notebooks and the model when its disk is getting full.
navigator.storage?.persist();

// Python's requests for files come through the service worker. A kernel that started before it, as one may on a
// slow first visit, would never see the learner's files, and would lose those that it wrote.
const filesPlugin = started.then(() => pluginRegistry._plugins.get(FILES_PLUGIN).service);
const serviceWorker = navigator.serviceWorker && Promise.race([
  filesPlugin.then(({ ready }) => ready).then(() => navigator.serviceWorker.ready).catch(console.warn),
  new Promise((resolve) => setTimeout(resolve, SERVICE_WORKER_TIMEOUT_MS)),
]);
const startSession = serviceManager.sessions.startNew.bind(serviceManager.sessions);
serviceManager.sessions.startNew = async (...options) => {
  await serviceWorker;
  return startSession(...options);
};

// Python waits while the page reads or writes a file for it, and JupyterLite sends no answer if that fails.
const files = (await filesPlugin)._driveContentsProcessor;
const processRequest = files.processDriveRequest.bind(files);
files.processDriveRequest = async (request) => {
  // JupyterLite parses whatever is written to a JSON file, even when that file has only been emptied.
  if (request.data?.format === "json" && !isJSON(request.data.data)) request.data.format = "text";
  try {
    return await processRequest(request);
  } catch (error) {
    console.warn(error);
    return { failed: true }; // kernel.js makes this an OSError
  }
};

function isJSON(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
