// One value for each RoPE pair, on a logarithmic axis. A curve is what `_drawn` gives in rope_scaling.py, with a look.
import { axes, linear, log } from "./axes.js";
import { clamp, number } from "./dom.js";

const BANDS = [["kept", "sky"], ["blended", "purple"], ["slowed", "orange"]];
const turns = (value) => value > 0 && value < Infinity;

function limits(curves, view, original) {
  const values = curves.flatMap((curve) => [...curve[view]].filter(turns));
  if (view === "divisor" || !values.length) values.push(1, 2); // even when nothing is slowed, there is a scale to read
  if (original) values.push(original, 1e8 / 3); // a still axis lets the eye follow the curves
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  if (view === "divisor") return [low / 1.15, high * 1.15];
  return [low / 2, original ? 10 ** Math.ceil(Math.log10(3 * high) - 1e-9) : high * 2];
}

// `original` marks the trained length. `banded` is the curve whose three bands are shaded, if it is Llama 3.1's.
export function chart(figure, { x: left, y: top, width, height }, curves, view, { original, banded } = {}) {
  const pairs = Math.max(...curves.map((curve) => curve[view].length));
  const mixed = curves.some((curve) => curve[view].length !== pairs); // heads of different sizes share an axis by pair ÷ pairs
  const x = linear([-0.5, pairs - 0.5], [left + 52, left + width - 8]);
  const [low, high] = limits(curves, view, original);
  const room = curves.every((curve) => curve[view].every(turns)) ? 1 : (high / low) ** 0.1; // for the bar of stopped pairs
  const y = log(view === "frequency" ? [low / room, high] : [low, high * room], [top + height - 38, top + 24], view === "divisor" ? 2 : 10);
  const place = (curve, pair) => x((pair * pairs) / curve[view].length);

  // A band begins half way between two of its own curve's pairs, which may be fewer than the axis has.
  const bands = banded?.bands;
  const edges = bands?.map((pair) => (pair === bands.at(-1) ? x.to : Math.max(place(banded, pair - 0.5), x.from)));
  BANDS.forEach(([name, colour], band) => {
    const look = { class: name, fill: `var(--${colour})`, opacity: 0.15 };
    if (bands) figure.rect(edges[band], y.to, edges[band + 1] - edges[band], y.from - y.to, look);
  });
  const xTicks = mixed ? [0, 0.25, 0.5, 0.75].map((share) => share * pairs) : x.ticks((x.to - x.from) / 45).filter(Number.isInteger);
  axes(figure, x, y, {
    xLabel: `${mixed ? "pair ÷ number of pairs" : "pair"}, from fast to slow`,
    yLabel: figure.data.axisLabels[view],
    xTicks,
    xFormat: (pair) => number(mixed ? pair / pairs : pair),
  });
  if (original) {
    figure.line(x.from, y(original), x.to, y(original), { "stroke-width": 0.8 });
    figure.text(x.from + 4, y(original) - 9, `trained on ${number(original)}`, { class: "small" });
  }

  const stopped = new Set();
  for (const curve of curves) {
    const { colour, width = 2, dash, dots } = curve, values = [...curve[view]];
    const points = values.map((value, pair) => [place(curve, pair), turns(value) ? y(value) : NaN]);
    if (!dots) figure.path(points, { stroke: colour, "stroke-width": width, "stroke-dasharray": dash });
    if (dots || values.filter(turns).length <= 8) {
      const d = points.filter((point) => Number.isFinite(point[1])).map((point) => `M${point}h0`).join("");
      figure.svg("path", { d, stroke: colour, "stroke-width": 4, "stroke-linecap": "round" });
    }
    // Pairs that do not turn lie off the axis, so a bar stands for them along the edge that they left by.
    const first = values.findIndex((value) => !turns(value));
    if (first < 0 || stopped.has(place(curve, first))) continue;
    const inward = view === "frequency" ? -1 : 1, edge = (inward > 0 ? y.to : y.from) + inward * (2 + 20 * stopped.size);
    stopped.add(place(curve, first));
    figure.line(place(curve, first), edge, place(curve, values.findLastIndex((value) => !turns(value))), edge, { stroke: colour, "stroke-width": 3 });
    figure.text(x.to, edge + 10 * inward, "these pairs do not turn", { class: "small", "text-anchor": "end" });
  }

  function text(_, column) {
    const pairOf = (curve) => clamp(Math.round((column * curve[view].length) / pairs), 0, curve[view].length - 1);
    const band = bands ? ` (${BANDS[bands.findLastIndex((edge) => edge <= pairOf(banded))][0]})` : "";
    const lines = curves.map((curve) => {
      const value = curve[view][pairOf(curve)];
      const which = mixed ? `, pair ${pairOf(curve)}${curve === banded ? band : ""}` : "";
      const axis = curve.sections?.length ? ` (M-RoPE: ${curve.sections[pairOf(curve)]})` : "";
      return `${curve.name}${which}: ${turns(value) ? number(value) : "does not turn"}${axis}`;
    });
    return [mixed ? view : `${view} of pair ${column}${band}`, ...lines].join("\n");
  }
  figure.rect(x.from, y.to, x.to - x.from, y.from - y.to, { class: view, fill: "none" });
  figure.spot({ x: x.from, y: y.to, width: x.to - x.from, height: y.from - y.to, columns: pairs, text });
}

// The legend's entries.
export function entries(curves, banded) {
  const line = ({ name, about, colour, width = 2, dash, dots }) => ({ label: about ? `${name}: ${about}` : name, colour, width: dots ? 3 : width, dash: dots ? "3 5" : dash });
  const patch = ([name, colour]) => ({ label: name, colour: `color-mix(in srgb, var(--${colour}) 30%, transparent)` });
  return [...curves.map(line), ...(banded?.bands ? BANDS.map(patch) : [])];
}
