// A cache's size against the length of the text: a curve for each design, and a bar for each at one length.
import { axes, linear, log } from "./axes.js";
import { number, short } from "./dom.js";

const DESIGN_COLOURS = ["red", "blue", "purple", "orange", "green", "grey"].map((name) => `var(--${name})`);
const DASHES = { windows: "7 5", hybrid: "2 3" }; // these run along other curves
const inBytes = (size) => short(size).replace(/[a-z]?$/i, " $&B");

export function draw(figure) {
  const { lengths, names, sizes } = figure.data;
  const [top, bottom, chosen] = [22, 250, lengths.indexOf(figure.state.tokens)];
  const x = log([lengths[0] / Math.SQRT2, lengths.at(-1) * Math.SQRT2], [52, figure.width - 8]);
  const y = log([Math.min(...sizes.flat()) / 2, Math.max(...sizes.flat()) * 2], [bottom, top]);
  axes(figure, x, y, { xLabel: "length of the text (tokens)", yLabel: "size of the cache", yFormat: inBytes });
  figure.line(x(lengths[chosen]), top, x(lengths[chosen]), bottom, { "stroke-dasharray": "3 3" });

  const left = 6 + Math.max(...names.map((name) => figure.measure(name)));
  const bar = linear([0, Math.max(...sizes.map((curve) => curve[chosen]))], [0, figure.width - left - 72]);
  figure.text(0, bottom + 52, `At ${number(lengths[chosen])} tokens`, { "font-weight": "bold" });
  sizes.forEach((curve, design) => {
    const [colour, level] = [DESIGN_COLOURS[design], bottom + 72 + 19 * design];
    figure.path(curve.map((size, i) => [x(lengths[i]), y(size)]), { stroke: colour, "stroke-dasharray": DASHES[names[design]] });
    figure.svg("circle", { cx: x(lengths[chosen]), cy: y(curve[chosen]), r: 3.5, fill: colour });
    figure.text(0, level, names[design]);
    figure.line(left, level, left + 10, level, { stroke: colour, "stroke-width": 13 });
    figure.rect(left + 12, level - 6.5, bar(curve[chosen]), 13, { fill: colour, opacity: 0.55 });
    figure.text(left + 16 + bar(curve[chosen]), level, inBytes(curve[chosen]), { class: "size" });
  });
  figure.height = bottom + 66 + 19 * names.length;

  const text = (_, i) => [`${number(lengths[i])} tokens`, ...names.map((name, design) => `${name}: ${inBytes(sizes[design][i])}`)].join("\n");
  const pick = (_, i) => figure.set("tokens", lengths[i]);
  figure.spot({ x: x.from, y: top, width: x.to - x.from, height: bottom - top, columns: lengths.length, text, pick });
}
