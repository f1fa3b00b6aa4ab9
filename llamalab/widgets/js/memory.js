// MemoryComparison, in memory.py: a bar for each format, divided by what the bytes are for, and a line at the budget.
import { axes, legend, linear } from "./axes.js";
import { chosenIndex, chosenLabel } from "./controls.js";
import { number } from "./dom.js";

const ROW = 30, BAR = 20;
const UNITS = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];

export function draw(figure) {
  const { name, formats, groups, cacheLabel, byContext } = figure.data, { budget } = figure.state;
  const { cache, totals, caption } = byContext[chosenIndex(figure, "context")];
  const parts = cache.bytes[0] ? [...groups, { label: cacheLabel, colour: "var(--grey)", ...cache }] : groups;
  const fits = totals.bytes.map((total) => !budget || total <= budget);

  figure.text(0, 9, figure.fitted(name, figure.width - 40), { "font-weight": 600 });
  const budgetKey = budget ? [{ label: "budget", colour: "currentColor", width: 1.5, dash: "5 3" }] : [];
  const top = legend(figure, 20, [...parts, ...budgetKey]) + 6, bottom = top + formats.length * ROW;
  const left = 8 + Math.max(...formats.map((format) => figure.measure(format)));
  const longest = Math.max(...totals.bytes, budget);
  const [unit, size] = UNITS.find(([, each]) => longest >= each) ?? ["bytes", 1];
  const x = linear([0, longest / size], [left, figure.width - 60]), at = (bytes) => x(bytes / size);
  axes(figure, x, linear([0, 1], [bottom, top]), { xLabel: `memory (${unit})`, xFormat: number, yTicks: [] });
  if (budget) figure.line(at(budget), top - 4, at(budget), bottom, { class: "budget", "stroke-width": 1.5, "stroke-dasharray": "5 3" });

  formats.forEach((format, row) => {
    const y = top + row * ROW;
    let start = 0;
    figure.text(left - 6, y + BAR / 2, format, { "text-anchor": "end" });
    for (const { colour, bytes } of parts) {
      figure.rect(at(start), y, at(start + bytes[row]) - at(start), BAR, { fill: colour, opacity: fits[row] ? 1 : 0.45 });
      start += bytes[row];
    }
    const labelX = at(start) + 5, labelWidth = figure.measure(totals.texts[row], 11);
    const crossed = labelX < at(budget) + 2 && at(budget) - 2 < labelX + labelWidth;
    if (crossed) figure.rect(at(budget) - 2, y + 2, 4, BAR - 4, { fill: "var(--paper)" }); // a gap in the budget's line
    figure.text(labelX, y + BAR / 2, totals.texts[row], { class: "small total" });
    const lines = parts.map(({ label, texts }) => `${label}: ${texts[row]}`);
    figure.spot({ x: 0, y, width: figure.width, height: BAR, text: [`${format}: ${totals.texts[row]}`, ...lines].join("\n") });
  });
  figure.height = bottom + 38;
  figure.caption = caption;
  if (budget) {
    const fitting = formats.filter((_, row) => fits[row]).join(", ") || "none";
    figure.caption += `\nWithin ${chosenLabel(figure, "budget")}: ${fitting}. An engine needs some working memory besides.`;
  }
}
