// Each request's block table, and the pool that they point into.
import { legend } from "./axes.js";

const COLOURS = ["blue", "orange", "green", "purple", "sky"].map((name) => `var(--${name})`);
const NAMES = "ABCDE", ENTRY = 28;

export function draw(figure) {
  const { size, tables, texts, shared } = figure.data, step = figure.state.pass;
  const [filled, owners, lengths, inTable] = ["filled", "owners", "lengths", "in_table"].map((name) => figure.data[name][step]);
  const colour = (block) => (owners[block] === shared ? "var(--red)" : COLOURS[owners[block]]);
  const users = (block) => tables.flatMap((table, request) => (table.slice(0, inTable[request]).includes(block) ? [request] : []));
  function about(block) {
    if (!filled[block]) return `block ${block}: free`;
    const [request] = users(block), text = texts[request][tables[request].indexOf(block)] ?? "(the reply)";
    return `block ${block}: ${filled[block]} of ${size} slots, for ${users(block).map((each) => NAMES[each]).join(", ")}\n${text}`;
  }

  figure.text(0, 8, "Block tables", { "font-weight": "bold" });
  let y = 20;
  const across = Math.floor((figure.width - 96) / ENTRY);
  tables.forEach((table, request) => {
    figure.text(0, y + 10, `${NAMES[request]}: ${lengths[request] ? `${lengths[request]} tokens` : "ended"}`, { "font-weight": "bold" });
    table.slice(0, inTable[request]).forEach((block, index) => {
      const box = { x: 96 + (index % across) * ENTRY, y: y + Math.floor(index / across) * 22, width: ENTRY - 2, height: 20 };
      figure.rect(box.x, box.y, box.width, box.height, { class: "entry", fill: colour(block), "fill-opacity": 0.25, stroke: colour(block) });
      figure.text(box.x + box.width / 2, box.y + 10, block, { "text-anchor": "middle", class: "small" });
      figure.spot({ ...box, text: about(block) });
    });
    y += Math.ceil(table.length / across) * 22 + 4;
  });

  figure.text(0, y + 12, "The pool", { "font-weight": "bold" });
  const slot = Math.min(7, (figure.width - 8) / size), pitch = size * slot + 8, columns = Math.floor((figure.width + 6) / pitch);
  filled.forEach((count, block) => {
    const box = { x: 1 + (block % columns) * pitch, y: y + 38 + Math.floor(block / columns) * 34, width: size * slot, height: 16 };
    figure.text(box.x, box.y - 7, `${block} ${NAMES[owners[block]] ?? ""}`, { class: "small" });
    figure.rect(box.x, box.y, box.width, box.height, { class: "block", fill: count ? "none" : "var(--faint)", stroke: count ? colour(block) : "none" });
    if (count) figure.line(box.x + 0.5, box.y + 8, box.x + count * slot, box.y + 8, { stroke: colour(block), "stroke-width": 13, "stroke-dasharray": `${slot - 1} 1` });
    figure.spot({ ...box, text: about(block) });
  });
  const entries = [{ label: "shared", colour: "var(--red)" }, { label: "free", colour: "var(--faint)" }];
  figure.height = legend(figure, y + 28 + Math.ceil(filled.length / columns) * 34, entries);
  figure.caption = `Simulated: ${figure.data.in_use[step]} slots are taken, and ${figure.data.stored[step]} of them hold a token.`;
}
