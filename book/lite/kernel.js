// Start Python with llamalab installed. JupyterLite's kernel loads this script in its worker, in place of
// Pyodide's own, and calls `loadPyodide`. llamalab/_browser.py is the other side.

const KERNELS = "/lib/llamalab-matmul.so";
const IPYTHON_PROFILE = "/home/pyodide/.ipython/profile_default";
const IPYTHON_CONFIG = "c.InteractiveShellApp.extensions = ['llamalab.exercises.optional']";
const KEPT = "/llamalab-kept"; // a folder that lasts from one visit to the next
const DRIVE = "/drive"; // where JupyterLite shows the page's files to Python
const IDLE_MS = 500;
const DOWNLOAD_TIMEOUT_MS = 300_000;
const INTERRUPT_CHECK_MS = 500;
const SIGINT = 2;

const page = new BroadcastChannel("llamalab"); // page.js listens

// A request that Python can wait for. It gives no bytes if it fails or is cut short.
function download(url) {
  const request = new XMLHttpRequest();
  request.open("GET", url, false);
  request.responseType = "arraybuffer";
  request.timeout = DOWNLOAD_TIMEOUT_MS;
  try {
    request.send();
  } catch {
    return new Uint8Array();
  }
  return new Uint8Array(request.status === 200 ? request.response : []);
}

// A busy worker hears no messages, and sharing memory with the page would need special headers. But it can
// read a blob's address. So each cell gets such an address, and page.js revokes it to interrupt the cell.
function interrupts() {
  let address = null, session = null, checked = 0;

  function beginCell(name) {
    session = name;
    address = URL.createObjectURL(new Blob(["running"]));
    page.postMessage({ session, address });
  }
  function endCell() {
    URL.revokeObjectURL(address);
    address = null;
  }
  const buffer = {
    get 0() {
      if (!address || Date.now() - checked < INTERRUPT_CHECK_MS) return 0;
      const isRunning = download(address).length > 0;
      checked = Date.now();
      if (isRunning) return 0;
      beginCell(session); // the cell may catch the interrupt and go on
      return SIGINT;
    },
    set 0(_) {},
  };
  return { beginCell, endCell, buffer };
}

// Python reaches the learner's files by requests to the page. An exception in one of those would end Python, and
// leave its cell running for ever. So a request that is lost, or that page.js says has failed, becomes an OSError.
function reportFileErrors({ FS, ERRNO_CODES }) {
  function guard(drive) {
    const request = drive.request.bind(drive);
    drive.request = (details) => {
      try {
        const answer = request(details);
        if (!answer?.failed) return answer;
      } catch (error) {
        console.warn(error);
      }
      throw new FS.ErrnoError(ERRNO_CODES.EIO);
    };
  }
  const { mount } = FS;
  FS.mount = (system, options, folder) => {
    if (folder === DRIVE) guard(system.API);
    return mount(system, options, folder);
  };
}

// Pyodide remembers each file that it has found, but the learner may since have deleted or renamed it.
function forgetLearnersFiles(FS) {
  for (const first of FS.nameTable) {
    for (let node = first; node; node = node.name_next) {
      if (node.mount.mountpoint === DRIVE && !FS.isRoot(node)) FS.hashRemoveNode(node);
    }
  }
}

// The parts of the model that the service worker has kept, by address. They are read while Python starts.
async function keptParts(siteURL, parts) {
  const found = new Map();
  const wanted = new Set(parts.map(({ name }) => siteURL + name));
  const kept = await caches.open(`${siteURL}model/`);
  async function read(request) {
    if (wanted.has(request.url)) found.set(request.url, await (await kept.match(request)).arrayBuffer());
    else await kept.delete(request); // it is from an earlier version of the site
  }
  await Promise.all((await kept.keys()).map(read));
  return found;
}

// Compiling Python's modules is much of a kernel's start, so their bytecode is kept in the browser's storage.
async function restoreBytecode(FS) {
  FS.mkdir(KEPT);
  FS.mount(FS.filesystems.IDBFS, {}, KEPT);
  await new Promise((resolve) => FS.syncfs(true, resolve)); // if that fails, Python compiles them again
}

let storing = null;
function storeBytecodeWhenIdle(FS) {
  clearTimeout(storing);
  storing = setTimeout(() => FS.syncfs(false, () => {}), IDLE_MS);
}

// Python trusts bytecode while its source's time is unchanged, and every start unpacks the sources anew.
function setSourceTimes(FS, folder, time) {
  for (const name of FS.readdir(folder).filter((name) => !name.startsWith("."))) {
    const path = `${folder}/${name}`;
    if (name.endsWith(".py")) FS.utime(path, time, time);
    else if (FS.isDir(FS.stat(path).mode)) setSourceTimes(FS, path, time);
  }
}

function install(pyodide, { built, standardLibrary }, packages, kernels) {
  const { FS } = pyodide;
  const sitePackages = pyodide.runPython("import site; site.getsitepackages()[0]");
  pyodide.unpackArchive(packages, "zip", { extractDir: sitePackages });
  setSourceTimes(FS, sitePackages, built);
  FS.writeFile(KERNELS, kernels);
  FS.mkdirTree(IPYTHON_PROFILE);
  FS.writeFile(`${IPYTHON_PROFILE}/ipython_config.py`, IPYTHON_CONFIG);
  pyodide.runPython(`
    import importlib, logging, os, shutil, sys

    sys.dont_write_bytecode = False
    # Python keeps no bytecode for modules in a zip archive, which is how Pyodide has its standard library.
    if not os.path.exists("${standardLibrary}"):
        shutil.unpack_archive("/lib/python312.zip", "${standardLibrary}")
        importlib.invalidate_caches()
    # Pyodide's matplotlib would make its list of fonts at every start, with a warning.
    logging.getLogger("matplotlib.font_manager").addFilter(lambda record: "font cache" not in record.msg)
    open("${standardLibrary}/fontlist.json", "a").close()
    os.remove("${sitePackages}/matplotlib/fontlist.json")
    os.symlink("${standardLibrary}/fontlist.json", "${sitePackages}/matplotlib/fontlist.json")
    # Each look at the learner's folder is a request to the page, so imports look there last.
    sys.path.remove("")
    sys.path.append("")
  `, { globals: pyodide.toPy({}) });
}

async function start(siteURL) {
  async function newest(name) {
    const response = await fetch(siteURL + name, { cache: "no-cache" });
    if (!response.ok) throw new Error(`${response.url} could not be downloaded.`);
    return response;
  }
  const bytesOf = async (name) => new Uint8Array(await (await newest(name)).arrayBuffer());

  const facts = await (await newest("site.json")).json();
  const indexURL = new URL(facts.pyodide, siteURL).href;
  const standardLibrary = `${KEPT}/pyodide-${facts.pyodideVersion}`;
  const env = { PYTHONPATH: standardLibrary, PYTHONPYCACHEPREFIX: `${KEPT}/bytecode` };
  importScripts(`${indexURL}pyodide.js`); // this replaces `self.loadPyodide`
  const [pyodide, packages, kernels, kept] = await Promise.all([
    self.loadPyodide({ indexURL, env, packages: facts.packages, fsInit: restoreBytecode }),
    bytesOf("packages.zip"),
    bytesOf("matmul.wasm"),
    keptParts(siteURL, facts.modelParts).catch(() => new Map()), // a page without HTTPS has no such storage
  ]);
  const missing = facts.packages.filter((name) => !(name in pyodide.loadedPackages));
  if (missing.length) throw new Error(`These packages could not be downloaded: ${missing.join(", ")}.`);
  install(pyodide, { built: facts.built, standardLibrary }, packages, kernels);
  reportFileErrors(pyodide);

  const { beginCell, endCell, buffer } = interrupts();
  pyodide.setInterruptBuffer(buffer);
  pyodide.registerJsModule("llamalab_site", {
    beginCell(session) {
      forgetLearnersFiles(pyodide.FS);
      beginCell(session);
    },
    endCell() {
      endCell();
      storeBytecodeWhenIdle(pyodide.FS);
    },
    download(name) {
      const bytes = kept.get(siteURL + name);
      kept.delete(siteURL + name); // Python will have its own copy
      return bytes ?? download(siteURL + name);
    },
    kernels: KERNELS,
    modelParts: facts.modelParts,
  });
  return pyodide;
}

self.loadPyodide = ({ siteURL }) =>
  start(siteURL).catch((error) => {
    page.postMessage({ failure: error.message }); // JupyterLite would only wait for ever
    throw error;
  });
