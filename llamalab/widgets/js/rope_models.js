// The RoPEs of the models that are ticked, on one pair of axes.
import { legend } from "./axes.js";
import { chart, entries } from "./rope_chart.js";

const COLOURS = ["blue", "orange", "green", "red", "purple", "sky"];
const DASHES = [undefined, "9 4", "2 3", "10 3 2 3", "5 5"]; // curves often coincide

export function draw(figure) {
  const curves = figure.data.curves
    .map((curve, at) => ({ ...curve, colour: `var(--${COLOURS[at % COLOURS.length]})`, dash: DASHES[at % DASHES.length] }))
    .filter((_, at) => figure.state[at] ?? true);
  figure.caption = curves.length ? "Point at a pair to read its values." : "Tick at least one model.";
  if (!curves.length) return;
  const banded = curves.filter((curve) => curve.about).length === 1 ? curves[0] : null;
  const height = figure.width < 560 ? 300 : 380;
  chart(figure, { x: 0, y: 0, width: figure.width, height }, curves, figure.state.show, { banded });
  figure.height = legend(figure, height, entries(curves, banded));
}
