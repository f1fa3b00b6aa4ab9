// A dial for each pair. Python gives each pair's speed, and the hands turn by that much for each token.
import { legend } from "./axes.js";
import { number, short } from "./dom.js";

const TURN = 2 * Math.PI;
const KEY = { stroke: "var(--blue)", "stroke-width": 3.5, "stroke-linecap": "round", class: "key" };
const QUERY = { "stroke-width": 1.5, "stroke-linecap": "round", class: "query" };
const BETWEEN = "#56b4e955", UNSEEN = "#f07830aa";

const degrees = (angle) => `${(((angle % TURN) / TURN) * 360).toFixed(1)}°`;

export function draw(figure) {
  const { shown, turning, frequency, wavelength, longestMet, sections } = figure.data;
  const { position, distance } = figure.state;
  const top = legend(figure, 0, [
    { label: "key", colour: KEY.stroke, width: 3.5 },
    { label: "query", colour: "currentColor", width: 1.5 },
    { label: "angle between them", colour: BETWEEN },
    { label: "never met in training", colour: UNSEEN },
    { label: "below: pair · tokens per turn", colour: "none" },
  ]);
  const columns = figure.width >= 520 ? 8 : 4, cell = figure.width / columns;
  const radius = Math.min(0.38 * cell, columns === 8 ? 34 : 22), rowHeight = 2 * radius + 24;
  figure.height = top + rowHeight * Math.ceil(shown.length / columns);

  shown.forEach((pair, index) => {
    const box = { x: (index % columns) * cell, y: top + Math.floor(index / columns) * rowHeight, width: cell, height: rowHeight };
    const x = box.x + cell / 2, y = box.y + radius + 3;
    const tip = (angle, length = radius) => [x + length * Math.cos(angle), y - length * Math.sin(angle)];
    const arc = (angle) => `A${radius} ${radius} 0 0 0 ${tip(angle)}`;
    const sector = (from, to, fill) => figure.svg("path", { d: `M${x} ${y}L${tip(from)}${arc((from + to) / 2)}${arc(to)}Z`, fill });

    const key = position * frequency[pair], apart = distance * frequency[pair];
    const isNew = distance > longestMet[pair];
    const met = isNew ? longestMet[pair] * frequency[pair] : apart % TURN;
    sector(key, key + met, BETWEEN);
    if (isNew) sector(key + met, key + Math.min(apart, TURN), UNSEEN);
    figure.svg("circle", { cx: x, cy: y, r: radius, fill: "none", stroke: "var(--grey)" });
    figure.line(x, y, ...tip(key + apart), QUERY);
    figure.line(x, y, ...tip(key, 0.72 * radius), KEY);
    const length = wavelength[pair] < 1e5 ? number(wavelength[pair]) : short(wavelength[pair]);
    figure.text(x, y + radius + 10, `${pair} · ${length}`, { class: "small", "text-anchor": "middle" });
    const axis = sections?.[pair]; // M-RoPE's time, height or width
    if (axis) figure.text(x - radius, y - radius + 4, axis[0], { class: "small axis-letter", "text-anchor": "middle" });

    const text = () => [
      `pair ${pair}: wavelength ${number(wavelength[pair])} tokens`,
      ...(axis ? [`in an image, it turns with the ${axis}`] : []),
      `key at ${degrees(key)}, query at ${degrees(key + apart)}`,
      `${degrees(apart)} apart${apart >= TURN ? `, after ${number(Math.floor(apart / TURN))} × 360°` : ""}`,
      ...(isNew ? [`training never passed ${degrees(met)}`] : []),
    ].join("\n");
    figure.spot({ ...box, text });
  });

  const wider = longestMet.filter((longest) => distance > longest).length;
  figure.caption += ` The key is at ${number(position)} and the query at ${number(position + distance)}.`;
  if (wider) figure.caption += ` ${wider} of ${turning} pairs have opened wider than in training.`;
}
