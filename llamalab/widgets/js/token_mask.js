// TokenMask, in steering.py: one step's likeliest tokens, before the mask and after it, over the whole reply.
import { percent } from "./dom.js";
import { legend, paragraph, tint } from "./tokens.js";

const ROW = 24, TOP = 20, ROWS = 8;
const FORCED = 0.45; // any stronger, and a dark theme's text is hard to read on it

export function draw(figure) {
  const { steps } = figure.data;
  const now = Math.min(figure.state.step, steps.length) - 1;
  const left = Math.min(130, 0.34 * figure.width), room = (figure.width - left - 12) / 2;
  figure.height = TOP + ROWS * ROW + 6;
  figure.caption = steps[now].caption;
  figure.text(left, 8, "the model's own");
  figure.text(left + room + 12, 8, "after the mask");
  steps[now].bars.forEach((bar, row) => {
    const y = TOP + row * ROW, fits = Math.floor((left - 8) / 7.3);
    const look = { "text-anchor": "end", "font-family": "monospace", "font-weight": bar.chosen && "bold", "text-decoration": !bar.allowed && "line-through" };
    figure.text(left - 8, y + 9, bar.label.length > fits ? `${bar.label.slice(0, fits - 1)}…` : bar.label, look);
    for (const [x, share] of [[left, bar.own], [left + room + 12, bar.allowed ? bar.left : null]]) {
      const length = share ? Math.max(share * room, 1) : 0, inside = length > room - 40;
      figure.rect(x, y, room, 18, { fill: "var(--faint)", opacity: 0.5 });
      figure.rect(x, y, length, 18, { fill: bar.allowed ? "var(--green)" : "var(--red)" });
      const words = share === null ? "masked" : share < 0.005 ? "<1%" : percent(share);
      figure.text(x + length + (inside ? -4 : 4), y + 9, words, { class: "small", "text-anchor": inside && "end", fill: inside && "black" });
    }
    figure.spot({ x: 0, y, width: figure.width, height: 18, text: `${bar.label}${bar.chosen ? " (chosen)" : ""}: ${bar.text}` });
  });

  const reply = paragraph(figure);
  steps.forEach((step, at) => {
    const border = at === now ? "currentColor" : "var(--faint)";
    const style = `${tint("red", FORCED * (1 - step.kept))} display: inline-block; margin: 1px; padding: 0 3px; font-family: monospace; border: 2px solid ${border}`;
    const element = figure.html("span", { class: "token", style }, step.label, reply);
    figure.spot({ element, text: `Step ${at + 1}: ${step.caption}`, pick: () => figure.set("step", at + 1) });
  });
  legend(figure, [["the model was willing", tint("grey", 0.12)], ["it was forced", tint("red", FORCED)]]);
}
