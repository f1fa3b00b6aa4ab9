// Wavelengths and divisors under the schemes that are ticked.
import { legend } from "./axes.js";
import { chart, entries } from "./rope_chart.js";

// In Python's order. Curves often coincide, so they differ in more than colour.
const SCHEMES = [
  { colour: "var(--grey)", width: 3.5 },
  { colour: "var(--orange)", width: 3.5 },
  { colour: "var(--green)", dash: "10 3 2 3" },
  { colour: "var(--blue)" },
  { colour: "var(--red)", dash: "8 4" },
];
const OWN = ["currentColor", "var(--purple)", "var(--sky)"].map((colour) => ({ colour, dots: true }));

export function draw(figure) {
  const { original, caption, yarn, model, notices } = figure.data;
  const curves = figure.data.curves
    .map((curve, at) => ({ ...curve, ...(SCHEMES[at] ?? OWN[(at - SCHEMES.length) % OWN.length]) }))
    .filter((curve) => figure.state[curve.box]);
  figure.caption = curves.length ? [caption, ...(figure.state.YaRN ? [yarn] : []), model].join(" ") : "Tick at least one scheme.";
  if (!curves.length) return;

  const banded = curves.find((curve) => curve.box === "Llama 3.1");
  const stacked = figure.width < 560;
  const box = { x: 0, y: 0, width: stacked ? figure.width : figure.width / 2, height: stacked ? 240 : 310 };
  chart(figure, box, curves, "wavelength", { original, banded });
  chart(figure, { ...box, ...(stacked ? { y: box.height } : { x: box.width }) }, curves, "divisor", { banded });
  figure.height = legend(figure, (stacked ? 2 : 1) * box.height, entries(curves, banded));
  for (const notice of notices) figure.html("div", { style: "font-weight: bold" }, notice);
}
