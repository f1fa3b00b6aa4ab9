// What a script's `draw(figure)` is given. It starts from a blank stage each time, and measures in CSS pixels.
import { html, isDark, svg } from "./dom.js";
import { Spots } from "./spots.js";

const IN_MEMORY = { willReadFrequently: true }; // small pictures made by hand gain nothing from a trip to the GPU

export class Figure {
  data = {}; // what Python's `_data` returned; an array is a typed array, or nested lists of them
  state = {}; // the controls' values, by name
  width = 0;
  height = 0; // the script sets this
  dark = false;
  caption = ""; // Python's, which the script may add to
  #parts;
  #spots;
  #paintings;
  #stale; // the last frame's shapes, from its last to its first
  #made = new WeakMap(); // what each text and line was made from
  #ruler = document.createElement("canvas").getContext("2d");

  constructor(parent, set) {
    this.set = set; // set(name, value) moves a control
    const label = "The figure. The arrow keys read it out, and Enter chooses.";
    const stage = html(parent, "div", { class: "stage", tabindex: 0, role: "application", "aria-label": label });
    this.#parts = { stage, canvas: html(stage, "canvas"), shapes: svg(stage, "svg"), flow: html(stage, "div", { class: "flow" }) };
    this.#parts.caption = html(parent, "p", { class: "caption" });
    this.#spots = new Spots(stage);
  }

  // Laying out text is most of the work, so a text or a line that has not changed since the last frame stays.
  svg(tag, attributes, text) {
    const old = this.#stale.pop(), recipe = (tag === "text" || tag === "line") && JSON.stringify([tag, attributes, text]);
    if (recipe && this.#made.get(old) === recipe && !old.firstElementChild) return old;
    const shape = svg(this.#parts.shapes, tag, attributes, text);
    old?.replaceWith(shape);
    this.#made.set(shape, recipe);
    return shape;
  }

  // An element below the drawing, for text that must wrap.
  html(tag, attributes, text, parent = this.#parts.flow) {
    return html(parent, tag, attributes, text);
  }

  line(x1, y1, x2, y2, look) {
    return this.svg("line", { x1, y1, x2, y2, stroke: "currentColor", ...look });
  }

  rect(x, y, width, height, look) {
    return this.svg("rect", { x, y, width: Math.max(width, 0), height: Math.max(height, 0), ...look });
  }

  // A line through [x, y] points, with a gap wherever one is not finite.
  path(points, look) {
    const drawn = (point) => point?.every(Number.isFinite);
    const d = points.map((point, i) => (drawn(point) ? `${drawn(points[i - 1]) ? "L" : "M"}${point}` : "")).join("");
    return this.svg("path", { d, fill: "none", stroke: "currentColor", "stroke-width": 2, ...look });
  }

  // `y` is the middle of the line of text.
  text(x, y, text, look) {
    return this.svg("text", { x, y, ...look }, text);
  }

  measure(text, size = 12) {
    this.#ruler.font = `${size}px system-ui, sans-serif`;
    return this.#ruler.measureText(text).width;
  }

  // The text, without as much of its middle as must go for it to fit. Names tend to differ at their ends.
  fitted(text, width) {
    const letters = [...text], kept = Math.floor((letters.length * width) / this.measure(text) / 2) - 1;
    if (this.measure(text) <= width) return text;
    return kept > 0 ? `${letters.slice(0, kept).join("")}…${letters.slice(-kept).join("")}` : "…";
  }

  // Paint on the canvas, which lies under the shapes: paint(context => ...). For thousands of marks.
  paint(painting) {
    this.#paintings.push(painting);
  }

  // A colour of figure.css, such as "blue", in a form that the canvas takes.
  colour(name) {
    return getComputedStyle(this.#parts.stage).getPropertyValue(`--${name}`).trim();
  }

  // A heat map. shade(row, column) is from 0 to 1, or NaN for a cell that is left `blank` (red, green, blue, alpha).
  // Cells smaller than a pixel are merged into patches that show their darkest, so that none is lost.
  cells({ x, y, width, height, rows, columns }, shade, colour = "blue", blank = [0, 0, 0, 0]) {
    const fit = (count, pixels) => (count > pixels ? Math.max(Math.floor(pixels / 2), 1) : count);
    const across = fit(columns, width), down = fit(rows, height);
    const image = new ImageData(across, down), pixels = image.data;
    for (let row = 0; row < rows; row++) {
      const start = Math.floor((row * down) / rows) * across;
      for (let column = 0; column < columns; column++) {
        const alpha = 4 * (start + Math.floor((column * across) / columns)) + 3, value = 8 + 247 * shade(row, column);
        if (value > pixels[alpha]) pixels[alpha] = value;
      }
    }
    const rgb = this.colour(colour).match(/\w\w/g).map((hex) => parseInt(hex, 16));
    for (let at = 0; at < pixels.length; at += 4) pixels.set(pixels[at + 3] ? rgb : blank, at);
    this.image(image, { x, y, width, height });
  }

  // Stretch an ImageData over a box, with its pixels as sharp cells.
  image(image, { x, y, width, height }) {
    this.paint((context) => {
      const small = new OffscreenCanvas(image.width, image.height);
      small.getContext("2d", IN_MEMORY).putImageData(image, 0, 0);
      context.imageSmoothingEnabled = false;
      context.drawImage(small, x, y, width, height);
    });
  }

  // A place with a read-out: {x, y, width, height} or {element}, with `text`, and `pick` if it can be clicked.
  // With `rows` or `columns` it is a grid, and text(row, column) and pick(row, column) are told which cell.
  spot(spot) {
    this.#spots.list.push({ rows: 1, columns: 1, ...spot });
  }

  redraw(draw) {
    const { stage, canvas, shapes, flow, caption } = this.#parts;
    this.dark = isDark(stage);
    stage.parentNode.classList.toggle("dark", this.dark);
    [this.width, this.height, this.caption] = [stage.parentNode.clientWidth, 0, this.data.caption ?? ""];
    [this.#paintings, this.#spots.list] = [[], []];
    this.#stale = [...shapes.children].reverse();
    flow.replaceChildren();
    stage.hidden = Boolean(this.data.refused);
    if (this.width && !stage.hidden) draw(this);
    for (const shape of this.#stale.splice(0)) shape.remove();

    shapes.style.height = canvas.style.height = `${this.height}px`;
    const density = this.#paintings.length && devicePixelRatio;
    [canvas.width, canvas.height] = [this.width * density, this.height * density];
    canvas.hidden = !density;
    const context = canvas.getContext("2d", IN_MEMORY);
    context.scale(density, density);
    for (const painting of this.#paintings) painting(context);
    if (caption.textContent !== this.caption) caption.textContent = this.caption;
    this.#spots.show();
  }
}
