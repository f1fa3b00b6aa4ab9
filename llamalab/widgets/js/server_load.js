// A dot for each request's time to first token, and under them the latency and the goodput at every load.
import { axes, legend, linear, log } from "./axes.js";
import { number } from "./dom.js";

const PLOT = 200; // the height of each plot, with its labels
const GOOD = { label: "good", colour: "var(--blue)" };
const LATE = { label: "first token too late", colour: "var(--red)" };
const PAUSED = { label: "a gap too long", colour: "var(--purple)" };
const LATENCIES = [
  { key: "median", label: "median", colour: "currentColor", width: 2 },
  { key: "p99", label: "p99", colour: "var(--orange)", dash: "5 3" },
];
const RATES = [
  { key: "throughput", label: "throughput", colour: "var(--grey)", dash: "2 3" },
  { key: "goodput", label: "goodput", colour: "var(--green)", width: 2 },
];

// One range for all the loads, so that the dots can be seen to rise.
function secondsScale(figure, top) {
  const { runs, ttft_limit: limit } = figure.data;
  const all = [limit, ...runs.flatMap((run) => [...run.ttfts])];
  return log([Math.min(...all) / 1.5, Math.max(...all) * 1.5], [top + PLOT - 38, top + 22]);
}

function requests(figure, run) {
  const { ttft_limit: ttftLimit, gap_limit: gapLimit } = figure.data;
  const top = legend(figure, 0, [GOOD, LATE, PAUSED, { label: "TTFT limit", colour: "currentColor", dash: "2 3" }]);
  const x = linear([-0.5, run.ttfts.length - 0.5], [44, figure.width - 12]), y = secondsScale(figure, top);
  axes(figure, x, y, { xLabel: "request, in order of arrival", yLabel: "TTFT (s)" });
  figure.line(x.from, y(ttftLimit), x.to, y(ttftLimit), { "stroke-dasharray": "2 3" });
  run.ttfts.forEach((ttft, index) => {
    let kind = GOOD;
    if (ttft > ttftLimit) kind = LATE;
    else if (run.gaps[index] > gapLimit) kind = PAUSED;
    figure.svg("circle", { cx: x(index), cy: y(ttft), r: 2.2, fill: kind.colour, class: kind === GOOD ? "good" : "bad" });
  });
  const text = (_, index) => `request ${index}\nTTFT ${number(run.ttfts[index])} s, longest gap ${number(run.gaps[index])} s`;
  figure.spot({ x: x.from, y: y.to, width: x.to - x.from, height: y.from - y.to, columns: run.ttfts.length, text });
  return top + PLOT + 4;
}

function curves(figure, left, width, y, yLabel, lines, unit) {
  const { runs } = figure.data, x = linear([25, 135], [left + 44, left + width - 12]);
  axes(figure, x, y, { xLabel: "load", yLabel, xTicks: [50, 75, 100, 125], xFormat: (load) => `${load}%` });
  const chosen = runs.find((run) => run.load === figure.state.load);
  for (const { key, colour, dash } of lines) {
    figure.path(runs.map((run) => [x(run.load), y(run[key])]), { stroke: colour, "stroke-dasharray": dash });
    figure.svg("circle", { cx: x(chosen.load), cy: y(chosen[key]), r: 4.5, fill: colour });
  }
  for (const run of runs) {
    const text = [`load ${run.load}%`, ...lines.map(({ key, label }) => `${label}: ${number(run[key])} ${unit}`)].join("\n");
    const pick = () => figure.set("load", run.load);
    figure.spot({ x: x(run.load - 5), y: y.to, width: x(10) - x(0), height: y.from - y.to, text, pick });
  }
}

export function draw(figure) {
  const { runs, capacity } = figure.data, run = runs.find((each) => each.load === figure.state.load);
  const top = legend(figure, requests(figure, run), [...LATENCIES, ...RATES]), wide = figure.width > 560;
  const [width, left, second] = wide ? [figure.width / 2, figure.width / 2, top] : [figure.width, 0, top + PLOT];
  const highest = Math.max(capacity, ...runs.map((each) => each.throughput));
  curves(figure, 0, width, secondsScale(figure, top), "TTFT (s)", LATENCIES, "s");
  curves(figure, left, width, linear([0, 1.1 * highest], [second + PLOT - 38, second + 22]), "requests/s", RATES, "requests/s");
  figure.height = second + PLOT;
  const count = run.ttfts.length, good = Math.round((count * run.goodput) / run.throughput);
  figure.caption = `${good} of the ${count} requests are good. Preemptions: ${run.preemptions}. ${figure.caption}`;
}
