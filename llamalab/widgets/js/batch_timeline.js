// A row for each request, and under them every setting's throughput and latency.
import { axes, legend, linear } from "./axes.js";
import { number } from "./dom.js";

const PLOT = 190; // the height of each lower plot, with its labels
const POLICIES = [
  { label: "continuous", colour: "var(--green)", width: 2, radius: 4.5 },
  { label: "static", colour: "var(--purple)", dash: "5 3", radius: 2.5 }, // the first shows through where they agree
];

function timeline(figure) {
  const { requests, began, tokens_at: tokensAt, span } = figure.data;
  const entries = [["waiting", "faint"], ["prefill", "orange"], ["decode: a mark for each token", "blue"]];
  const top = legend(figure, 0, entries.map(([label, name]) => ({ label, colour: `var(--${name})` }))) + 22;
  const lane = Math.min(22, 256 / requests.length), bottom = top + lane * requests.length;
  const x = linear([0, span], [40, figure.width - 12]);
  axes(figure, x, linear([0, 1], [bottom, top]), { xLabel: "seconds", yLabel: "request", yTicks: [] });
  requests.forEach(([prompt, reply], index) => {
    const y = top + index * lane, times = tokensAt[index];
    const bar = (from, to, look) => figure.rect(x(from), y + 1, x(to) - x(from), lane - 2, look);
    if (lane > 11 || index % 2 === 0) figure.text(34, y + lane / 2, index, { "text-anchor": "end", class: "small" });
    bar(0, began[index], { fill: "var(--faint)" });
    bar(began[index], times[0], { fill: "var(--orange)", class: "prefill" });
    bar(times[0], times.at(-1), { fill: "var(--blue)", "fill-opacity": 0.3 });
    figure.svg("path", { d: Array.from(times, (time) => `M${x(time)},${y + 1}v${lane - 2}`).join(""), stroke: "var(--blue)" });
    const text = `request ${index}: ${prompt} tokens in, ${reply} out\nfirst token at ${number(times[0])} s, last at ${number(times.at(-1))} s`;
    figure.spot({ x: x.from, y, width: x.to - x.from, height: lane, text });
  });
  return bottom + 44;
}

function curves(figure, left, top, width, yLabel, value) {
  const { points, chosen } = figure.data, sizes = [...new Set(points.map((point) => point.seats))];
  const x = linear([-0.5, sizes.length - 0.5], [left + 40, left + width - 12]);
  const y = linear([0, 1.12 * Math.max(...points.map(value))], [top + PLOT - 38, top + 22]);
  axes(figure, x, y, { xLabel: "max_seqs", yLabel, xTicks: [...sizes.keys()], xFormat: (index) => sizes[index] });
  const place = (point) => [x(sizes.indexOf(point.seats)), y(value(point))];
  for (const { label, colour, dash, radius } of POLICIES) {
    const places = points.filter((point) => point.policy === label).map(place);
    figure.path(places, { stroke: colour, "stroke-dasharray": dash });
    for (const [cx, cy] of places) figure.svg("circle", { cx, cy, r: radius, fill: colour });
  }
  const [cx, cy] = place(points.find(({ policy, seats }) => policy === chosen[0] && seats === chosen[1]));
  figure.svg("circle", { cx, cy, r: 7, fill: "none", stroke: "currentColor", "stroke-width": 1.5 });

  const about = ({ policy, throughput, latency }) => `${policy}: ${number(throughput)} tokens/s, ${number(1000 * latency)} ms a token`;
  const text = (_, index) => [`max_seqs ${sizes[index]}`, ...points.filter((point) => point.seats === sizes[index]).map(about)].join("\n");
  const pick = (_, index) => figure.set("max_seqs", sizes[index]);
  figure.spot({ x: x.from, y: y.to, width: x.to - x.from, height: y.from - y.to, columns: sizes.length, text, pick });
}

export function draw(figure) {
  const top = legend(figure, timeline(figure), POLICIES), wide = figure.width > 560;
  const [width, left, second] = wide ? [figure.width / 2, figure.width / 2, top] : [figure.width, 0, top + PLOT];
  curves(figure, 0, top, width, "throughput (tokens/s)", (point) => point.throughput);
  curves(figure, left, second, width, "latency (mean ms between tokens)", (point) => 1000 * point.latency);
  figure.height = second + PLOT;
}
