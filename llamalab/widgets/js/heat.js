// What several heat maps share: colours of their own choosing, and labels along their sides.
import { linear } from "./axes.js";
import { clamp, number } from "./dom.js";

export const rgb = (hex) => hex.match(/\w\w/g).map((digits) => parseInt(digits, 16));

// The colour that lies `share` of the way along a list of [red, green, blue].
export function blend(stops, share) {
  const along = clamp(share, 0, 1) * (stops.length - 1), index = Math.min(Math.floor(along), stops.length - 2);
  return stops[index].map((channel, i) => channel + (along - index) * (stops[index + 1][i] - channel));
}

// As `figure.cells`, but colour(value) gives each cell's [red, green, blue, alpha]. A NaN is left blank.
// Cells smaller than a pixel are merged, and show their value of largest size.
export function colouredCells(figure, { x, y, width, height, rows, columns }, valueAt, colour) {
  const across = Math.min(columns, Math.floor(width)), down = Math.min(rows, Math.floor(height));
  const values = new Float64Array(across * down).fill(NaN);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const at = Math.floor((row * down) / rows) * across + Math.floor((column * across) / columns), value = valueAt(row, column);
      if (Number.isNaN(values[at]) || Math.abs(value) > Math.abs(values[at])) values[at] = value;
    }
  }
  const image = new ImageData(across, down);
  values.forEach((value, at) => Number.isNaN(value) || image.data.set(colour(value), 4 * at));
  figure.image(image, { x, y, width, height });
}

// The middle of one of a grid's rows, or of one of its columns.
export const rowMiddle = (grid, row) => grid.y + ((row + 0.5) * grid.height) / grid.rows;
export const columnMiddle = (grid, column) => grid.x + ((column + 0.5) * grid.width) / grid.columns;

// Name as many rows as there is room for, to the left of the grid. The row `chosen` comes first, and then the last.
// Returns the spacing of the named rows, which is 1 if they all have names.
export function nameRows(figure, grid, nameOf, chosen, look = {}) {
  const every = Math.ceil((12 * grid.rows) / grid.height - 1e-9), named = chosen === undefined ? [] : [chosen];
  const regular = Array.from({ length: Math.ceil(grid.rows / every) }, (_, index) => index * every);
  for (const row of [grid.rows - 1, ...regular]) {
    if (named.every((other) => Math.abs(row - other) >= every)) named.push(row);
  }
  for (const row of named) {
    const weight = row === chosen && "bold";
    figure.text(grid.x - 5, rowMiddle(grid, row), nameOf(row), { class: "small", "text-anchor": "end", "font-weight": weight, ...look });
  }
  return every;
}

// Number some of the columns under the grid, counting from `first`, and name the axis. Returns the y below it.
export function numberColumns(figure, grid, label, first = 0) {
  const last = first + grid.columns - 1, room = figure.measure(number(last)) + 14, y = grid.y + grid.height;
  const ticks = linear([first, last], [0, 1]).ticks(Math.min(grid.width / room, Math.max(grid.columns - 1, 1)));
  for (const tick of ticks.filter(Number.isInteger)) {
    figure.text(columnMiddle(grid, tick - first), y + 10, number(tick), { class: "small", "text-anchor": "middle" });
  }
  figure.text(grid.x + grid.width / 2, y + 25, label, { "text-anchor": "middle" });
  return y + 34;
}
