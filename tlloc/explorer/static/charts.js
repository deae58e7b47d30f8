// The map, the scatter plot and the histogram. They draw on canvases, with translucent colours that suit any theme.

const BLUE = "0,114,178";
const ORANGE = "230,159,0";
const RED = "213,94,0";

const formatUnitName = (ranking, flatIndex) => `L${Math.floor(flatIndex / ranking.shape[1])}.${ranking.letter}${flatIndex % ranking.shape[1]}`;

function prepareCanvas(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  context.font = "11px system-ui, sans-serif";
  context.fillStyle = context.strokeStyle = getComputedStyle(canvas).color;
  return context;
}

function drawText(context, text, x, y, align = "center") {
  Object.assign(context, { textAlign: align, textBaseline: "middle" }).fillText(text, x, y);
}

function traceCircle(context, x, y, radius) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
}

// Layer by unit. If there are more units than cells, a cell shows its highest-scoring unit.
class UnitMap {
  static LEFT = 30;

  constructor({ onOpen, onToggle, onRange }) {
    this.canvas = h("canvas.map", { role: "img", ariaLabel: "Map of units" });
    this.tooltip = h("div.tip", { hidden: true });
    this.element = h("div.map-frame", {}, this.canvas, this.tooltip);
    this.canvas.onpointerdown = (event) => {
      this.start = this.getCellAt(event);
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = () => (this.tooltip.hidden = true);
    this.canvas.onpointerup = (event) => {
      const [from, to] = [this.start, this.getCellAt(event)];
      this.start = null;
      if (!from || !this.ranking) return;
      this.draw(this.ranking, this.selected, this.opened); // without the rectangle
      if (from.layer !== to.layer || Math.abs(from.x - to.x) > 4) onRange(this.getUnitsBetween(from, to), event.shiftKey);
      else (event.shiftKey ? onToggle : onOpen)(this.bestUnits[to.layer * this.columns + to.column]);
    };
  }

  update(ranking, selected, opened) {
    const renderKey = [this.element.clientWidth, getComputedStyle(this.canvas).color, opened, selected].join();
    if (ranking !== this.ranking || renderKey !== this.renderKey) this.draw(ranking, selected, opened);
    this.renderKey = renderKey;
  }

  draw(ranking, selected, opened) {
    const [layers, width] = ranking.shape;
    const plotWidth = Math.max(this.element.clientWidth - UnitMap.LEFT, 100);
    if (ranking !== this.ranking || plotWidth !== this.plotWidth) this.bin(ranking, plotWidth);
    Object.assign(this, { selected, opened });
    const context = prepareCanvas(this.canvas, UnitMap.LEFT + plotWidth, layers * this.row + 18);
    const foreground = context.fillStyle;
    const labelStep = Math.ceil(14 / this.row);
    for (let layer = 0; layer < layers; layer += labelStep) drawText(context, `L${layer}`, UnitMap.LEFT - 5, this.y(layer), "right");
    const step = width <= 48 ? 1 : 2 ** Math.ceil(Math.log2(width / 8));
    for (let index = 0; index < width; index += step) drawText(context, index, this.x(index), layers * this.row + 10);
    context.imageSmoothingEnabled = false;
    context.drawImage(this.bitmap, UnitMap.LEFT, 0, plotWidth, layers * this.row);
    context.strokeStyle = "#8884";
    context.strokeRect(UnitMap.LEFT + 0.5, 0.5, plotWidth - 1, layers * this.row - 1);
    context.fillStyle = context.strokeStyle = foreground;
    const getPoint = (flatIndex) => [this.x(flatIndex % width), this.y(Math.floor(flatIndex / width))];
    for (const flatIndex of selected) {
      traceCircle(context, ...getPoint(flatIndex), selected.length > 300 ? 1.3 : 2.5);
      context.fill();
    }
    if (opened !== null) {
      traceCircle(context, ...getPoint(opened), 7);
      Object.assign(context, { lineWidth: 2 }).stroke();
    }
    return context;
  }

  bin(ranking, plotWidth) {
    const [layers, width] = ranking.shape;
    const { values, neutral, scale } = ranking;
    const columns = Math.min(width, Math.floor(plotWidth / 3));
    const bestUnits = new Int32Array(layers * columns).fill(-1);
    for (let layer = 0, flatIndex = 0; layer < layers; layer++) {
      for (let index = 0; index < width; index++, flatIndex++) {
        const cell = layer * columns + Math.floor((index * columns) / width);
        if (bestUnits[cell] < 0 || values[flatIndex] > values[bestUnits[cell]]) bestUnits[cell] = flatIndex;
      }
    }
    const image = new ImageData(columns, layers);
    const [above, below] = [RED, BLUE].map((colour) => colour.split(","));
    bestUnits.forEach((flatIndex, cell) => {
      const fraction = (values[flatIndex] - neutral) / scale;
      const pixel = (layers - 1 - Math.floor(cell / columns)) * columns + (cell % columns);
      image.data.set([...(fraction > 0 ? above : below), 255 * Math.min(Math.abs(fraction), 1) ** 1.3], 4 * pixel);
    });
    const bitmap = h("canvas", { width: columns, height: layers });
    bitmap.getContext("2d").putImageData(image, 0, 0);
    Object.assign(this, { ranking, plotWidth, columns, bestUnits, bitmap, row: Math.max(Math.min(Math.floor(240 / layers), 14), 4) });
  }

  x(index) {
    return UnitMap.LEFT + ((index + 0.5) * this.plotWidth) / this.ranking.shape[1];
  }

  // The first layer is at the bottom, as in tlloc's plots.
  y(layer) {
    return (this.ranking.shape[0] - layer - 0.5) * this.row;
  }

  getCellAt({ offsetX: x, offsetY: y }) {
    if (!this.ranking) return null;
    const clampIndex = (value, count) => Math.min(Math.max(Math.floor(value), 0), count - 1);
    const layers = this.ranking.shape[0];
    return { x, y, layer: clampIndex(layers - y / this.row, layers), column: clampIndex(((x - UnitMap.LEFT) / this.plotWidth) * this.columns, this.columns) };
  }

  getUnitsBetween(from, to) {
    const width = this.ranking.shape[1];
    const first = Math.ceil((Math.min(from.column, to.column) * width) / this.columns);
    const stop = Math.ceil(((Math.max(from.column, to.column) + 1) * width) / this.columns);
    const units = [];
    for (let layer = Math.min(from.layer, to.layer); layer <= Math.max(from.layer, to.layer); layer++) {
      for (let index = first; index < stop; index++) units.push(layer * width + index);
    }
    return units;
  }

  hover(event) {
    const cell = this.getCellAt(event);
    if (!cell) return;
    const flatIndex = this.bestUnits[cell.layer * this.columns + cell.column];
    this.tooltip.textContent = `${formatUnitName(this.ranking, flatIndex)}: ${formatNumber(this.ranking.values[flatIndex])}`;
    Object.assign(this.tooltip.style, { left: `${Math.min(cell.x + 12, this.plotWidth - 100)}px`, top: `${cell.y + 14}px` });
    this.tooltip.hidden = false;
    if (this.start) this.draw(this.ranking, this.selected, this.opened).strokeRect(this.start.x, this.start.y, cell.x - this.start.x, cell.y - this.start.y);
  }
}

// Every unit's score in two rankings. A click opens the nearest of the top ones.
function createScatterPlot(first, second, k, names, onOpen) {
  const [size, margin] = [300, 44];
  const canvas = h("canvas.scatter", { role: "img", ariaLabel: "Scores in the two phenomena" });
  const [firstTop, secondTop] = [first, second].map((ranking) => new Set(ranking.order.subarray(0, k)));
  const [xs, ys] = [first, second].map(({ values, order, neutral }) => {
    const high = values[order[0]];
    // The damage penalty gives a few units very low scores, so the axis is clipped.
    const low = Math.max(values.reduce((a, b) => Math.min(a, b)), neutral - 1.5 * Math.abs(high - neutral));
    return { low, high, toPixel: (flatIndex) => (Math.max(values[flatIndex] - low, 0) / (high - low || 1)) * (size - 12) + 6 };
  });
  const getPoint = (flatIndex) => [margin + xs.toPixel(flatIndex), size - ys.toPixel(flatIndex)];
  const top = [...new Set([...firstTop, ...secondTop])];
  canvas.paint = () => {
    const context = prepareCanvas(canvas, size + margin, size + 36);
    const foreground = context.fillStyle;
    drawText(context, formatNumber(xs.low), margin, size + 10, "left");
    drawText(context, formatNumber(xs.high), margin + size, size + 10, "right");
    drawText(context, names[0], margin + size / 2, size + 26);
    context.save();
    context.rotate(-Math.PI / 2);
    drawText(context, formatNumber(ys.low), -size, margin - 10, "left");
    drawText(context, formatNumber(ys.high), 0, margin - 10, "right");
    drawText(context, names[1], -size / 2, margin - 26);
    context.restore();
    Object.assign(context, { strokeStyle: "#8884", fillStyle: "#8886" }).strokeRect(margin + 0.5, 0.5, size - 1, size - 1);
    const drawn = new Uint8Array((size + margin) ** 2);
    for (let flatIndex = 0; flatIndex < first.values.length; flatIndex++) {
      const [x, y] = [(margin + xs.toPixel(flatIndex)) | 0, (size - ys.toPixel(flatIndex)) | 0];
      if (!drawn[x * size + y]) context.fillRect(x - 1, y - 1, 2, 2);
      drawn[x * size + y] = 1;
    }
    for (const flatIndex of top) {
      context.fillStyle = firstTop.has(flatIndex) && secondTop.has(flatIndex) ? foreground : `rgb(${firstTop.has(flatIndex) ? BLUE : ORANGE})`;
      traceCircle(context, ...getPoint(flatIndex), 3);
      context.fill();
    }
  };
  canvas.onclick = ({ offsetX, offsetY }) => {
    const getDistance = (flatIndex) => Math.hypot(getPoint(flatIndex)[0] - offsetX, getPoint(flatIndex)[1] - offsetY);
    const nearest = top.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
    if (getDistance(nearest) < 10) onOpen(nearest);
  };
  return { canvas, shared: [...firstTop].filter((flatIndex) => secondTop.has(flatIndex)) };
}

function createHistogram(card) {
  const canvas = h("canvas", { role: "img", ariaLabel: "Histogram of activations" });
  canvas.paint = () => {
    const [width, height] = [336, 90];
    const context = prepareCanvas(canvas, width, height + 18);
    drawText(context, formatNumber(card.low), 0, height + 10, "left");
    drawText(context, formatNumber(card.high), width, height + 10, "right");
    context.fillRect(0, height, width, 0.5);
    const sides = [card.good, card.bad].map((counts) => counts.map((count) => count / counts.reduce((a, b) => a + b)));
    const [maxFraction, step] = [Math.max(...sides.flat()), width / card.good.length];
    sides.forEach((fractions, side) => {
      context.fillStyle = `rgba(${side ? ORANGE : BLUE},.6)`;
      fractions.forEach((fraction, bin) => context.fillRect(bin * step, height, step - 1, (-height * fraction) / maxFraction));
    });
  };
  return canvas;
}
