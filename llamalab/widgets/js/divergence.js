// TraceComparison, in divergence.py: maps of the relative error, above one token's row in both traces.
import { axes, legend, linear, log } from "./axes.js";
import { controlNamed } from "./controls.js";
import { number } from "./dom.js";
import { blend, colouredCells, columnMiddle, nameRows, numberColumns, rgb, rowMiddle } from "./heat.js";

const BLANK = 255; // as in divergence.py
const FAULT = ["#fee38c", "#fd9a41", "#e8281f", "#a00026"].map(rgb);
const CHART = 110; // the height of a close-up

const scientific = (value) => (Number.isFinite(value) ? value.toExponential(1) : "infinite");
const tick = (value) => (value && (Math.abs(value) < 0.01 || Math.abs(value) >= 1e4) ? Number(value.toPrecision(2)).toExponential() : number(value)).replaceAll("-", "−");

export function draw(figure) {
  const { verdict, names, steps, closeUps } = figure.data;
  const { step, token } = figure.data.place ?? figure.state; // a saved copy has no place of its own
  const closeUp = closeUps[`${step} ${token}`];

  const mapsEnd = drawMaps(figure, step, token);
  if (closeUp) {
    figure.height = drawCloseUp(figure, closeUp, mapsEnd + 8);
    figure.html("div", { class: "finding" }, closeUp.caption);
  } else {
    figure.height = mapsEnd + 8;
    const finding = `${names[step]}, token ${token}: ${errorText(steps[step][token])}.`;
    figure.html("div", { class: "finding" }, `${finding} To draw the values here needs Python: this copy has those near the place where it opens.`);
  }
  const style = `border-left: 4px solid var(--${verdict.agree ? "green" : "red"}); padding: 4px 10px; margin-top: 8px`;
  figure.html("div", { class: "verdict", style }, verdict.text);
}

function errorText(distance) {
  return Number.isNaN(distance) ? "neither trace has this token" : `the relative error is ${scientific(distance)}`;
}

// Greys up to the tolerance, and then yellow to red.
function colourScale({ tolerance, scale: [least, most] }) {
  const along = (value, low, high) => (high > low ? Math.log(Math.max(value, low) / low) / Math.log(high / low) : 1);
  return (distance) => {
    if (distance > tolerance) return [...blend(FAULT, along(distance, tolerance, most)), 255];
    return [140, 140, 140, 30 + 110 * along(distance, least, tolerance)];
  };
}

// Returns the y below the maps.
function drawMaps(figure, step, token) {
  const { block, title, names, worst, steps } = figure.data;
  const blocks = controlNamed(figure, "block").options, labels = controlNamed(figure, "step").labels;
  const colour = colourScale(figure.data), sideBySide = figure.width >= 560, height = sideBySide ? 256 : 220;
  const labelWidth = 96, right = figure.width - 10, columns = worst[0].length;
  const width = sideBySide ? (right - 46 - labelWidth - 10) / 2 : right - labelWidth;

  function drawMap(x, y, heading, table, row, nameOf) {
    const grid = { x, y: y + 22, width, height, rows: table.length, columns };
    figure.text(x + width / 2, y + 9, heading, { "text-anchor": "middle" });
    colouredCells(figure, grid, (r, c) => table[r][c], colour);
    nameRows(figure, grid, nameOf, row);
    numberColumns(figure, grid, "token");
    const ring = { cx: columnMiddle(grid, token), cy: rowMiddle(grid, row), r: 7, fill: "none" };
    figure.svg("circle", { ...ring, stroke: "var(--paper)", "stroke-width": 4.5 }); // blue alone is lost on dark red
    figure.svg("circle", { ...ring, stroke: "var(--blue)", "stroke-width": 2 });
    return grid;
  }

  const overview = drawMap(sideBySide ? 46 : labelWidth, 0, "the worst step of each block", worst, blocks.indexOf(block), (row) => blocks[row]);
  figure.text(0, 0, "block", { "text-anchor": "middle", transform: `translate(${overview.x - 38} ${overview.y + height / 2}) rotate(-90)` });
  figure.spot({
    ...overview,
    text: (row, at) => `block ${blocks[row]}, token ${at}: ${errorText(worst[row][at])}`,
    pick(row, at) {
      figure.set("block", blocks[row]);
      figure.set("token", at);
    },
  });
  const detail = drawMap(right - width, sideBySide ? 0 : height + 60, title, steps, step, (row) => figure.fitted(labels[row], labelWidth - 4));
  figure.spot({
    ...detail,
    text: (row, at) => `${names[row]}, token ${at}: ${errorText(steps[row][at])}`,
    pick(row, at) {
      figure.set("step", row);
      figure.set("token", at);
    },
  });
  return drawColourBar(figure, colour, detail.y + height + 42);
}

function drawColourBar(figure, colour, top) {
  const [least, most] = figure.data.scale, words = "relative error (grey: within tolerance)";
  const beside = figure.width >= 560, x = beside ? figure.width / 2 : 16;
  const bar = { x, y: beside ? top : top + 16, width: Math.min(figure.width - x - 16, 268), height: 10, rows: 1, columns: 128 };
  const scale = log([least, most], [bar.x, bar.x + bar.width]);
  figure.text(beside ? x - 20 : 0, top + 5, words, { "text-anchor": beside && "end" });
  colouredCells(figure, bar, (_, column) => least * (most / least) ** ((column + 0.5) / bar.columns), colour);
  for (const value of scale.ticks(4)) figure.text(scale(value), bar.y + 19, tick(value), { class: "small", "text-anchor": "middle" });
  return bar.y + 28;
}

// Returns the y below the two charts.
function drawCloseUp(figure, { length, values, gap, marks }, top) {
  const healthy = { label: "healthy", colour: "var(--sky)", width: 3 }, suspect = { label: "suspect", colour: "currentColor", width: 0.8 };
  const markKey = marks.length ? [{ label: "infinite or NaN in one trace", colour: "var(--red)", width: 11, dash: "2 4" }] : [];
  if (figure.dark) healthy.colour = "#2b7bbb"; // a pale line would hide the white one on top of it
  const y = legend(figure, top, [healthy, suspect, ...markKey]) + 24;
  const sideBySide = figure.width >= 560, width = sideBySide ? figure.width / 2 : figure.width;

  function drawChart({ low, high, lines }, looks, yLabel, left, chartTop) {
    const x = linear([-0.5, length - 0.5], [left + 52, left + width - 14]), scale = linear([low, high], [chartTop + CHART, chartTop]);
    const xTicks = x.ticks(Math.min((x.to - x.from) / 50, length)).filter(Number.isInteger);
    axes(figure, x, scale, { xLabel: "index in this token's row", yLabel, xTicks, yFormat: tick });
    lines.forEach((line, index) => {
      const { colour, width: thickness, label } = looks[index], spacing = (line.length - 1) / Math.max(line.heights.length - 1, 1);
      const points = Array.from(line.heights, (height, at) => [x(at * spacing), height === BLANK ? NaN : chartTop + CHART * (1 - height / (BLANK - 1))]);
      figure.path(points, { class: label, stroke: colour, "stroke-width": thickness, "stroke-linejoin": "round" });
      const isAlone = ([, level], at) => !Number.isNaN(level) && !Number.isFinite(points[at - 1]?.[1]) && !Number.isFinite(points[at + 1]?.[1]);
      for (const [cx, cy] of points.filter(isAlone)) figure.svg("circle", { cx, cy, r: 1.5 + thickness, fill: colour }); // a line needs two points
    });
    const d = Array.from(marks, (index) => `M${x(index)} ${chartTop + CHART}v-16`).join("");
    figure.svg("path", { class: "marks", d, stroke: "var(--red)", "stroke-width": 1.5 });
    return chartTop + CHART + 40;
  }

  const end = drawChart(values, [healthy, suspect], "value", 0, y);
  return drawChart(gap, [{ label: "gap", colour: "var(--red)", width: 1 }], "suspect − healthy", figure.width - width, sideBySide ? y : end + 24);
}
