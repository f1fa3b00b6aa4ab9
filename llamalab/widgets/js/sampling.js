// SamplingDials, in sampling.py: the likeliest next tokens, as the model has them and as the sampler draws them.
import { axes, legend, linear } from "./axes.js";
import { chosenIndex } from "./controls.js";
import { number, percent } from "./dom.js";

const ROW = 24;
const OWN = "#8c8c8c66";
const LETTER = 7.3; // the width of one, in the tokens' font

function probability(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return share >= 0.9995 && share < 1 - 1e-6 ? ">99.9%" : percent(share, 1);
}

export function draw(figure) {
  const { vocabulary, labels, ranks, own, odds, outcomes, outcomeByTopKAndP, outcomeByMinP } = figure.data;
  const [topK, topP, minP] = ["top_k", "top_p", "min_p"].map((name) => chosenIndex(figure, name));
  const outcome = Math.min(outcomeByTopKAndP[topK][topP], outcomeByMinP[minP]); // the strictest cut decides
  const kept = outcomes.kept[outcome];

  const rows = labels.map((label, row) => ({ label, own: own[row], odds: ranks[row] < kept ? odds[row] : 0 }));
  if (vocabulary > labels.length) {
    rows.push({ label: `${number(vocabulary - labels.length)} others`, own: own.at(-1), odds: outcomes.oddsOfOthers[outcome] });
  }
  const total = rows.reduce((sum, row) => sum + row.odds, 0);

  const top = legend(figure, 0, [
    { label: "the model's own", colour: OWN },
    { label: "what is drawn from", colour: "var(--blue)" },
  ]) + 4;
  const letters = Math.min(Math.max(...rows.map((row) => row.label.length)), figure.width < 480 ? 14 : 20);
  const left = Math.ceil(letters * LETTER) + 8, bottom = top + rows.length * ROW;
  const longest = Math.max(...rows.map((row) => Math.max(row.own, row.odds / total)));
  const x = linear([0, longest], [left, figure.width - 50]);
  const xFormat = (share) => `${number(100 * share)}%`;
  axes(figure, x, linear([0, 1], [bottom, top]), { xLabel: "probability of coming next", xFormat, yTicks: [] });

  rows.forEach((row, index) => {
    const y = top + index * ROW, share = row.odds / total, spelling = [...row.label];
    const label = spelling.length > letters ? `${spelling.slice(0, letters - 1).join("")}…` : row.label;
    const words = share ? probability(share) : "cut";
    figure.text(left - 6, y + 10, label, { "text-anchor": "end", "font-family": "ui-monospace, monospace" });
    figure.rect(left, y, x(row.own) - left, 20, { fill: OWN });
    figure.rect(left, y + 5, x(share) - left, 10, { fill: "var(--blue)" });
    figure.text(x(Math.max(row.own, share)) + 4, y + 10, words, { class: "small share" });
    const text = `${row.label}\nthe model's own: ${probability(row.own)}\nwhat is drawn from: ${words}`;
    figure.spot({ x: 0, y, width: figure.width, height: 20, text });
  });
  figure.height = bottom + 38;
  figure.caption = `${number(kept)} of ${number(vocabulary)} tokens can be drawn. `
    + `They hold ${probability(outcomes.ownShare[outcome])} of the model's own probability.`;
}
