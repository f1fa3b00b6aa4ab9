// rounding.py's figure: a plane of two weights, the points that they can be rounded to, and two choices.
import { axes, legend, linear } from "./axes.js";
import { number } from "./dom.js";

const CHOICES = [
  { key: "nearest", label: "plain", colour: "var(--orange)", radius: 9 },
  { key: "gptq", label: "GPTQ", colour: "var(--green)", radius: 5.5 },
];

export function draw(figure) {
  const { weights, levels, moved, ellipse } = figure.data;
  const { first, second } = figure.state;
  const pair = weights.indexOf(first) * weights.length + weights.indexOf(second);

  const entries = CHOICES.map(({ key, label, colour }) => (
    { label: `${label}: output error ${figure.data[key].errors[pair].toFixed(2)}`, colour }
  ));
  const top = legend(figure, 0, [{ label: "exact weights", colour: "currentColor" }, ...entries]) + 26;
  const side = Math.min(figure.width - 50, 400);
  const [low, high] = [levels[0] - 0.25, levels.at(-1) + 0.25];
  const x = linear([low, high], [42, 42 + side]), y = linear([low, high], [top + side, top]);
  figure.height = top + side + 38;
  axes(figure, x, y, { xLabel: "weight 1", yLabel: "weight 2", xTicks: levels, yTicks: levels });

  for (const across of levels) {
    figure.line(x(across), y.from, x(across), y.to, { stroke: "var(--faint)" });
    for (const up of levels) figure.svg("circle", { cx: x(across), cy: y(up), r: 2.5, fill: "var(--grey)" });
  }

  const isInside = (point) => point.every((value) => value >= low && value <= high);
  for (const { key, label, colour, radius } of CHOICES) {
    const [across, up] = figure.data[key].points[pair], error = figure.data[key].errors[pair];
    const outline = ellipse.map(([right, above]) => [first + error * right, second + error * above]);
    const pixels = outline.map((point) => (isInside(point) ? [x(point[0]), y(point[1])] : [NaN, NaN]));
    figure.path(pixels, { stroke: colour, "stroke-width": radius / 3 });
    const element = figure.svg("circle", { class: key, cx: x(across), cy: y(up), r: radius, fill: colour });
    figure.spot({ element, text: `${label}: (${number(across)}, ${number(up)})\noutput error ${error.toFixed(2)}` });
  }

  // GPTQ rounds weight 1 and moves weight 2 to make up for that. Then it rounds weight 2.
  const [across, up] = figure.data.gptq.points[pair];
  const route = [[first, second], [across, moved[pair]], [across, up]];
  figure.path(route.map(([right, above]) => [x(right), y(above)]), { "stroke-dasharray": "3 3", "stroke-width": 1.5 });
  figure.svg("circle", { cx: x(first), cy: y(second), r: 4, fill: "currentColor" });
  figure.caption += ` The dashed line is GPTQ's route: it rounds weight 1 to ${number(across)}, `
    + `moves weight 2 to ${number(moved[pair], Math.abs(moved[pair]) < 1 ? 2 : 3)}, and rounds that to ${number(up)}.`;
}
