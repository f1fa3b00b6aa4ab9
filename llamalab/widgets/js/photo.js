// A PNG of a figure, for the snapshot that GitHub shows. The browser draws it, from a copy inside an SVG image.
import { html, svg } from "./dom.js";

// `settings` is a line of text that stands in for the controls, above the drawing.
export async function photograph(root, styles, settings) {
  const parts = [root.querySelector(".stage"), root.querySelector(".caption")];
  const width = root.clientWidth;
  const heading = html(root, "p", { class: "settings" }, settings); // on the page only to be measured
  const top = heading.offsetHeight;
  heading.remove();
  const height = top + Math.ceil(parts[1].getBoundingClientRect().bottom - parts[0].getBoundingClientRect().top) + 8;
  const picture = svg(document.createDocumentFragment(), "svg", { width, height });
  const copy = html(svg(picture, "foreignObject", { width, height }), "div", { class: root.className });
  copy.style.color = getComputedStyle(root).color;
  html(copy, "style", {}, styles);
  copy.append(heading, ...parts.map((part) => part.cloneNode(true)));
  for (const passing of copy.querySelectorAll("canvas, .outline, .readout")) passing.remove();

  const image = new Image();
  // XML allows no control characters but these three, and a typed text or a reply may have others.
  const source = new XMLSerializer().serializeToString(picture).replace(/(?![\t\n\r])\p{Cc}/gu, "");
  image.src = `data:image/svg+xml,${encodeURIComponent(source)}`;
  await image.decode();
  const canvas = new OffscreenCanvas(1.5 * width, 1.5 * height);
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(root).getPropertyValue("--paper");
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.scale(1.5, 1.5);
  const painted = root.querySelector("canvas");
  if (painted.width && painted.height) context.drawImage(painted, 0, top, width, painted.clientHeight);
  context.drawImage(image, 0, 0);
  return (await canvas.convertToBlob()).arrayBuffer();
}
