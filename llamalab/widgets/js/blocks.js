// BlockAnatomy, in blocks.py: a block's weights among their levels, what rounding did to them, and the block's bytes.
import { axes, linear } from "./axes.js";
import { controlNamed } from "./controls.js";
import { number } from "./dom.js";
import { legend, tint } from "./tokens.js";

const TINTS = {
  scale: tint("orange", 0.44), d: tint("orange", 0.44), dmin: tint("purple", 0.44),
  "scales and mins": tint("green", 0.38), codes: tint("sky", 0.25),
};
const LEVELS = 220, ERRORS = 60; // the heights of the two charts

export function draw(figure) {
  const { places, blocks, note } = figure.data;
  const { row, column } = figure.data.place ?? figure.state; // a saved copy has no place of its own
  const block = blocks[`${row} ${Math.floor(column / places.length)}`];
  if (block.refusal) {
    figure.caption = block.refusal;
    return;
  }
  const index = column - block.start;
  drawCharts(figure, block, index);
  figure.html("div", { style: "font-weight: 600" }, block.facts);
  figure.html("div", { style: "font-size: 12px; opacity: 0.8" }, block.origin);
  drawBytes(figure, block, places[index]);
  figure.html("div", { class: "story" }, block.stories[index]);
  if (note) figure.html("div", { class: "note", style: "white-space: normal" }, note);
}

function drawCharts(figure, { start, before, after, levels, levelsLabel, stories }, chosen) {
  const count = after.length, group = count / levels.length;
  const errors = after.map((value, index) => (before ? value - before[index] : 0));
  const reach = Math.max(...[after, before ?? [], ...levels].flatMap((values) => Array.from(values, Math.abs))) || 1;
  const worst = Math.max(reach / 14, ...errors.map(Math.abs)); // about the same in each format, to compare them
  const top = 44, x = linear([start - 0.5, start + count - 0.5], [54, figure.width - 12]);
  const y = linear([-1.1 * reach, 1.1 * reach], [top + LEVELS, top]);
  const errorY = linear([-1.1 * worst, 1.1 * worst], [y.from + 28 + ERRORS, y.from + 28]);
  const cell = (x.to - x.from) / count, radius = count > 32 ? 2.6 : Math.min(5, cell / 2);

  const ring = (cx, cy, r) => figure.svg("circle", { class: "before", cx, cy, r, fill: "none", stroke: "currentColor", "stroke-width": 0.8 });
  const dot = (cx, cy, r) => figure.svg("circle", { class: "after", cx, cy, r: 0.62 * r, fill: "var(--blue)" });
  const level = (from, to, height) => figure.line(from, height, to, height, { stroke: "var(--grey)", "stroke-width": 0.6, opacity: 0.7 });
  const key = [["as stored", (at) => dot(at, 9, 5)], [levelsLabel, (at) => level(at - 7, at + 7, 9)]];
  if (before) key.unshift(["before", (at) => ring(at, 9, 5)]);
  let along = 8;
  for (const [label, mark] of key) {
    mark(along);
    figure.text(along + 11, 9, label);
    along += figure.measure(label) + 34;
  }

  // This chart has no grid lines, which would pass for levels.
  figure.text(x.from - 38, top - 14, "weight");
  for (const tick of y.ticks(8)) figure.text(x.from - 5, y(tick), number(tick), { "text-anchor": "end", class: "small" });
  levels.forEach((values, index) => {
    for (const value of values) level(x.from + index * group * cell, x.from + (index + 1) * group * cell, y(value));
  });
  axes(figure, x, errorY, { xLabel: "column", yLabel: "error", xFormat: number, yFormat: number, yTicks: before ? errorY.ticks(3) : [] });
  figure.line(x(start + chosen), top, x(start + chosen), errorY.from, { stroke: "var(--red)" });
  after.forEach((value, index) => {
    const middle = x(start + index), [high, low] = [Math.max(errors[index], 0), Math.min(errors[index], 0)];
    dot(middle, y(value), radius);
    if (!before) return;
    ring(middle, y(before[index]), radius);
    figure.rect(middle - 0.45 * cell, errorY(high), 0.9 * cell, errorY(low) - errorY(high), { fill: "var(--blue)" });
  });
  if (!before) figure.text((x.from + x.to) / 2, errorY(0), "unknown: the file has only rounded weights", { class: "small", "text-anchor": "middle" });

  const columns = controlNamed(figure, "column").options, real = Math.min(count, columns.start + columns.length - start); // the rest are padding
  figure.spot({
    x: x.from, y: top, width: real * cell, height: errorY.from - top, columns: real,
    text: (_, index) => stories[index],
    pick: (_, index) => figure.set("column", start + index),
  });
  figure.height = errorY.from + 40;
}

// The bytes in hexadecimal, tinted by part. Those that the chosen weight needs are outlined.
function drawBytes(figure, { bytes }, { byte, nibble, scaleBytes }) {
  const { parts } = figure.data;
  legend(figure, parts.map(([part, size]) => [`${part}: ${size} bytes`, TINTS[part]]));
  const strip = figure.html("div", { class: "bytes", style: "display: flex; flex-wrap: wrap; gap: 2px; font: 12px/22px monospace; margin-bottom: 6px" });
  parts.flatMap(([part, size]) => Array(size).fill(part)).forEach((part, at) => {
    const needed = at === byte || scaleBytes.includes(at), outline = needed ? "outline: 2px solid var(--red); outline-offset: -1px" : "";
    const element = figure.html("span", { class: needed && "needed", style: `width: 21px; text-align: center; ${TINTS[part]} ${outline}` }, undefined, strip);
    for (const [half, digit] of [["high", bytes[at] >> 4], ["low", bytes[at] & 15]]) {
      const isCode = at === byte && (nibble === half || !nibble);
      figure.html(isCode ? "u" : "span", { style: isCode && "font-weight: bold" }, digit.toString(16), element);
    }
    figure.spot({ element, text: `byte ${at}: ${part}` });
  });
}
