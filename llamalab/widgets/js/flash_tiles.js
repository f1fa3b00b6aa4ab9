// The matrix of scores with one tile in it, and the running maximum and sum of that tile's last query.
import { axes, linear } from "./axes.js";
import { number } from "./dom.js";

export function draw(figure) {
  const { tokens, scores, range: [low, high], tile, steps } = figure.data;
  const at = figure.state.step - 1, now = steps[at];
  const count = tokens.length, wide = figure.width > 560;
  const side = wide ? 330 : figure.width - 24, cell = side / count;
  const map = { x: 20, y: 20, width: side, height: side, rows: count, columns: count };
  const stepAt = (query, key) => steps.findIndex(({ row, column }) => row === query - (query % tile) && column === key - (key % tile));
  const inTile = (query, key) => query >= now.row && query < now.row + tile && key >= now.column && key < now.column + tile;

  figure.text(map.x + side / 2, 8, "key", { "text-anchor": "middle" });
  figure.text(0, 0, "query", { "text-anchor": "middle", transform: `translate(8 ${map.y + side / 2}) rotate(-90)` });
  figure.cells(map, (query, key) => (inTile(query, key) && Number.isFinite(scores[query][key]) ? (scores[query][key] - low) / (high - low || 1) : NaN));
  steps.forEach(({ row, column }, index) => {
    const look = index === at ? { fill: "none", stroke: "var(--red)", "stroke-width": 2, class: "tile" } : { fill: index < at ? "var(--green)" : "none", "fill-opacity": 0.2, stroke: "var(--faint)" };
    figure.rect(map.x + column * cell, map.y + row * cell, Math.min(tile, count - column) * cell, Math.min(tile, count - row) * cell, look);
  });
  figure.spot({
    ...map,
    pick: (query, key) => stepAt(query, key) < 0 || figure.set("step", stepAt(query, key) + 1),
    text(query, key) {
      const index = stepAt(query, key), names = `query ${query} ${tokens[query]}\nkey ${key} ${tokens[key]}\n`;
      if (index !== at) return names + (index < 0 ? "never made" : index < at ? "done, and gone" : "not made yet");
      return `${names}score ${number(scores[query][key])}\nrunning max ${number(now.best[query - now.row])}, running sum ${number(now.total[query - now.row])}`;
    },
  });

  const last = now.best.length - 1, query = now.row + last;
  const row = steps.filter((step) => step.row === now.row), done = row.filter((step) => step.column <= now.column);
  const end = (step) => Math.min(step.column + tile, count) - 0.5;
  const stairs = (name, y) => done.flatMap((step) => [[x(step.column - 0.5), y(step[name][last])], [x(end(step)), y(step[name][last])]]);
  const [left, top] = wide ? [map.x + side + 60, 0] : [40, map.y + side + 10];
  const x = linear([-0.5, count - 0.5], [left, figure.width - 6]);
  const upper = linear([low, high], [top + 150, top + 26]);
  const lower = linear([0, 1.1 * Math.max(...row.map((step) => step.total[last]))], [top + 314, top + 204]);
  axes(figure, x, upper, { yLabel: `query ${query}: its scores, and the running max` });
  axes(figure, x, lower, { xLabel: "key", yLabel: "its running sum of exp(score − max)" });
  for (let key = 0; key < end(now); key++) {
    const fill = key < now.column ? "var(--grey)" : "var(--blue)";
    if (Number.isFinite(scores[query][key])) figure.svg("circle", { cx: x(key), cy: upper(scores[query][key]), r: 3, fill });
  }
  figure.path(stairs("best", upper), { stroke: "var(--orange)" });
  figure.path(stairs("total", lower), { stroke: "var(--green)" });
  for (const step of done) {
    const text = `after key ${end(step) - 0.5}\nrunning max ${number(step.best[last])}, running sum ${number(step.total[last])}`;
    figure.spot({ x: x(step.column - 0.5), y: upper.to, width: x(end(step)) - x(step.column - 0.5), height: lower.from - upper.to, text });
  }
  figure.height = Math.max(map.y + side, top + 350) + 2;
  figure.caption += ` Query ${query} now has running max ${number(now.best[last])} and running sum ${number(now.total[last])}.`;
}
