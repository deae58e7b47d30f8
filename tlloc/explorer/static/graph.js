// Draws a circuit whose nodes and edges can be clicked. Python computes the layout.

const INPUT_COLOURS = { q: "#e69f00", k: "#009e73", v: "#2b8fd0", "": "#8a8a8a" };

function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) name === "onclick" ? (element.onclick = value) : element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

function renderCircuitGraph({ columns, nodes, edges }, cut, { onOpen, onToggle }) {
  const [width, rowHeight] = [1000, 34];
  const rowCount = 1 + Math.max(...nodes.map(({ at }) => at[1]));
  const scale = width / columns.at(-1)[1][1];
  const toPixels = ([x, y]) => [x * scale, (rowCount - y - 0.5) * rowHeight];
  const regions = columns.map(([name, [left, right]], index) => [
    createSvg("rect", { x: left * scale, width: (right - left) * scale, height: rowCount * rowHeight, fill: index % 2 ? "none" : "#8881" }),
    createSvg("text", { x: ((left + right) / 2) * scale, y: rowCount * rowHeight + 14 }, name),
  ]);
  const lines = edges.map(({ name, input, size, ends }, index) => {
    const [[x0, y0], [x1, y1]] = ends.map(toPixels);
    const d = `M${x0},${y0} C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2} ${x1},${y1}`;
    const [isCut, weight] = [cut.includes(index), Math.abs(size) ** 0.5];
    const style = { stroke: isCut ? "#d55e00" : INPUT_COLOURS[input], "stroke-width": 0.6 + 5 * weight, opacity: isCut ? 1 : 0.35 + 0.6 * weight };
    const dashes = isCut ? "10 8" : size < 0 ? "2 3" : "none";
    return createSvg("g", { class: "edge", onclick: () => onToggle(index) }, createSvg("title", {}, name), createSvg("path", { d, ...style, "stroke-dasharray": dashes }), createSvg("path", { d, stroke: "transparent", "stroke-width": 7 }));
  });
  const boxes = nodes.map(({ name, at, opens }) => {
    const [x, y] = toPixels(at);
    return createSvg("g", { class: opens ? "node opens" : "node", onclick: () => opens && onOpen(opens) }, createSvg("rect", { x: x - 28, y: y - 9, width: 56, height: 18, rx: 3 }), createSvg("text", { x, y: y + 4 }, name));
  });
  // The strongest edges come first, and so are drawn last.
  return createSvg("svg", { viewBox: `0 0 ${width} ${rowCount * rowHeight + 20}`, role: "img", "aria-label": "Circuit" }, regions.flat(), lines.reverse(), boxes);
}
