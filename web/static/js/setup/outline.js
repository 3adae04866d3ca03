// Draws one zone, line or mask as SVG, in pixels so that its handles stay round.

const ARROW_PX = 28;

function element(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

export function outline(shape, { width, height }, isOpen) {
  const points = shape.points.map(([x, y]) => [x * width, y * height]);
  const group = element("g", { class: `drawn as-${shape.kind}` });
  if (!points.length) return group;
  group.append(element(isOpen || shape.kind === "lines" ? "polyline" : "polygon", { points: points.join(" ") }));
  if (shape.kind === "lines" && points.length === 2) group.append(arrow(...points));
  const [x, y] = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
  group.append(Object.assign(element("text", { x, y: y - 8 }), { textContent: shape.name.value }));
  points.forEach(([cx, cy], index) => {
    group.append(Object.assign(element("circle", { cx, cy, r: 6 }), { corner: { shape, index } }));
  });
  return group;
}

// "In" is to the right, for someone who walks along the line as the picture shows it.
function arrow([x0, y0], [x1, y1]) {
  const turn = (Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI;
  const transform = `translate(${(x0 + x1) / 2} ${(y0 + y1) / 2}) rotate(${turn})`;
  return element("path", { d: `M0 0v${ARROW_PX}m-7-8l7 8 7-8`, transform });
}
