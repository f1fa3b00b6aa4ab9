// GGUFExplorer, in explorer.py: the map of a file, some of a tensor's values, and the bytes beside their meaning.
import { axes, linear } from "./axes.js";
import { number } from "./dom.js";
import { colouredCells, nameRows, numberColumns, rgb } from "./heat.js";
import { tint } from "./tokens.js";

const PIECE = 24, PATCH = 144; // heights
const MAP = 3 * (PIECE + 21); // the map's usual height, which it keeps so that what is below stays where it is
const GUIDE = "Click the map or a list. Each strip magnifies the one above. The smallest parts are widened.";

const sum = (pieces, valueOf) => pieces.reduce((total, piece) => total + valueOf(piece), 0);

export function draw(figure) {
  const { strips, patch, tables } = figure.data;
  let y = 0;
  for (const strip of strips) y = drawStrip(figure, strip, y);
  y = Math.max(y, MAP) + 6;
  figure.height = patch ? drawPatch(figure, patch, y) : y;
  for (const table of tables) drawTable(figure, table);
  figure.html("div", { style: "font-size: 12px; opacity: 0.75" }, GUIDE);
}

// Each piece is as wide as its share of the bytes, but never narrower than its label. Returns the y below the strip.
function drawStrip(figure, { title, pieces }, top) {
  figure.text(0, top + 9, figure.fitted(title, figure.width));
  const lines = layOut(pieces.map((piece) => ({ ...piece, least: figure.measure(piece.label, 11) + 7 })), figure.width);
  lines.forEach((line, index) => {
    const y = top + 18 + index * (PIECE + 1);
    for (const { x, width, label, about, colour, first, last } of line) {
      const box = { x, y, width: width - 1, height: PIECE };
      const chosen = first <= figure.data.region && figure.data.region <= last;
      figure.rect(x, y, box.width, PIECE, { fill: colour, opacity: 0.44 });
      if (chosen) figure.rect(x + 1, y + 1, box.width - 2, PIECE - 2, { fill: "none", stroke: "currentColor", "stroke-width": 2 });
      figure.text(x + box.width / 2, y + PIECE / 2, figure.fitted(label, figure.width), { class: "small piece", "text-anchor": "middle" });
      figure.spot({ ...box, text: about, pick: () => figure.set("region", first) });
    }
  });
  return top + 20 + lines.length * (PIECE + 1);
}

// The pieces on as few lines as their labels allow. All the lines have one scale, which is the largest that fits.
function layOut(pieces, width) {
  const tightest = wrap(pieces, pieces.map((piece) => piece.least), width);
  for (let total = tightest.length * width; total > sum(pieces, (piece) => piece.least); total -= width / 50) {
    const lines = wrap(pieces, shareOut(pieces, total), width);
    if (lines.length <= tightest.length) return lines;
  }
  return tightest;
}

function wrap(pieces, widths, lineWidth) {
  const lines = [];
  let x = Infinity;
  pieces.forEach((piece, index) => {
    const width = Math.min(widths[index], lineWidth);
    if (x + width > lineWidth + 0.01) {
      lines.push([]);
      x = 0;
    }
    lines.at(-1).push({ ...piece, x, width });
    x += width;
  });
  return lines;
}

// Widths in proportion to the bytes, among the pieces for which that is more than their least.
function shareOut(pieces, width) {
  const size = (piece) => piece.bytes || 1;
  let free = pieces;
  for (;;) {
    const room = width - sum(pieces, (piece) => (free.includes(piece) ? 0 : piece.least));
    const perByte = room / sum(free, size);
    const wideEnough = free.filter((piece) => size(piece) * perByte >= piece.least);
    if (wideEnough.length === free.length) return pieces.map((piece) => (free.includes(piece) ? size(piece) * perByte : piece.least));
    free = wideEnough;
  }
}

// The values as colours, beside the spread of those same values. Returns the y below them.
function drawPatch(figure, { top: firstRow, left: firstColumn, values, limit, counts }, top) {
  const sideBySide = figure.width >= 560, split = sideBySide ? Math.round(0.64 * figure.width) : figure.width;
  const x = Math.max(30, figure.measure(number(firstRow + values.length)) + 8);
  const grid = { x, y: top + 22, width: split - x - 14, height: PATCH, rows: values.length, columns: values[0].length };
  const [negative, positive] = ["blue", "red"].map((name) => rgb(figure.colour(name)));
  const colour = (value) => (Number.isFinite(value) ? [...(value < 0 ? negative : positive), (255 * Math.abs(value)) / limit] : [140, 140, 140, 255]);
  colouredCells(figure, grid, (row, column) => (Number.isNaN(values[row][column]) ? Infinity : values[row][column]), colour);
  figure.rect(grid.x, grid.y, grid.width, grid.height, { class: "patch", fill: "none", stroke: "var(--faint)" });
  figure.text(0, top + 8, "row");
  nameRows(figure, grid, (row) => number(firstRow + row));
  const gridEnd = numberColumns(figure, grid, "column", firstColumn);
  const valueText = (value) => (Number.isNaN(value) ? "NaN" : number(value, 4));
  figure.spot({ ...grid, text: (row, column) => `row ${number(firstRow + row)}, column ${number(firstColumn + column)}: ${valueText(values[row][column])}` });

  // The strip under the histogram is the key to the colours.
  const histogramTop = sideBySide ? grid.y : gridEnd + 22, bottom = histogramTop + (sideBySide ? PATCH : 80);
  const along = linear([-limit, limit], [sideBySide ? split + 44 : 44, figure.width - 20]), width = along.to - along.from;
  const y = linear([0, Math.max(...counts, 1)], [bottom - 10, histogramTop]), bin = width / counts.length;
  const xTicks = along.ticks(width / 38), yTicks = y.ticks(3).filter(Number.isInteger);
  axes(figure, along, Object.assign((count) => y(count), { from: bottom, to: y.to }), { xLabel: "value, in the part shown", yLabel: "count", xFormat: (tick) => number(tick, 2), xTicks, yTicks });
  counts.forEach((count, index) => count && figure.rect(along.from + index * bin, y(count), bin, y.from - y(count), { fill: "var(--grey)" }));
  const key = { x: along.from, y: bottom - 8, width, height: 8, rows: 1, columns: 64 };
  colouredCells(figure, key, (_, column) => limit * ((2 * column + 1) / key.columns - 1), colour);
  return Math.max(gridEnd, bottom + 36) + 4;
}

// In a narrow figure, the field and its meaning go under the bytes.
function drawTable(figure, { title, rows }) {
  const wide = figure.width >= 720, code = "font: 12px/1.5 ui-monospace, monospace";
  figure.html("div", { style: "font-weight: 600" }, title);
  const columns = wide ? "minmax(52px, max-content) 360px max-content 1fr" : "max-content max-content 1fr";
  const table = figure.html("div", { class: "bytes", style: `display: grid; grid-template-columns: ${columns}; gap: 1px 10px; margin-bottom: 8px` });
  const cell = (text, style) => figure.html("div", { style }, text, table);
  const [digitsPlace, rolePlace] = wide ? ["", ""] : ["grid-column: 2 / 4", "grid-column: 2"];

  cell("offset", "opacity: 0.7; text-align: right");
  cell("bytes, in hexadecimal", `opacity: 0.7; ${digitsPlace}`);
  if (wide) for (const heading of ["field", "meaning"]) cell(heading, "opacity: 0.7");
  for (const { offset, digits, role, meaning, colour } of rows) {
    cell(offset, `${code}; text-align: right`);
    const bytes = wide ? digits : digits.replace(/\n(?!…)/g, " "); // lines of 16 would not fit
    figure.html("span", { style: tint(colour, 0.28) }, bytes, cell(undefined, `${code}; ${digitsPlace}`));
    cell(role, rolePlace);
    cell(meaning, code);
  }
}
