// Renders each panel from its data.

const TABLE_ROWS = 100;

// The placeholder for a failed or pending response.
function renderPlaceholder(response) {
  return response.error ? h("div.error", { role: "alert" }, response.error) : h("span.waiting", {}, "working…");
}

function renderUnitTable(ranking, other, selected, view, sorting, { open, toggle, sort }) {
  const ranks = new Map([...ranking.order].map((flatIndex, rank) => [flatIndex, rank + 1]));
  const columns = [
    ["rank", (flatIndex) => ranks.get(flatIndex) ?? Infinity, (flatIndex) => ranks.get(flatIndex) ?? ""],
    ["unit", (flatIndex) => flatIndex, (flatIndex) => h("button.link", { onclick: () => open(flatIndex) }, formatUnitName(ranking, flatIndex))],
    ["score", (flatIndex) => -ranking.values[flatIndex], (flatIndex) => formatNumber(ranking.values[flatIndex])],
  ];
  if (other) columns.push(["other", (flatIndex) => -other.values[flatIndex], (flatIndex) => formatNumber(other.values[flatIndex])]);
  const [, getSortKey] = columns.find(([name]) => name === sorting.column) ?? columns[0];
  const units = [...new Set([...ranking.order.subarray(0, TABLE_ROWS), ...selected.slice(0, TABLE_ROWS)])];
  units.sort((a, b) => sorting.sign * (getSortKey(a) - getSortKey(b)) || 0);

  const selectedSet = new Set(selected);
  const getArrow = (name) => (name === sorting.column ? (sorting.sign > 0 ? " ▾" : " ▴") : "");
  const header = columns.map(([name]) => h("th", {}, h("button.link", { onclick: () => sort(name) }, name + getArrow(name))));
  const rows = units.map((flatIndex) => {
    const checkbox = h("input", { type: "checkbox", checked: selectedSet.has(flatIndex), ariaLabel: `Select ${formatUnitName(ranking, flatIndex)}`, onchange: () => toggle(flatIndex) });
    return h(flatIndex === view.unit ? "tr.opened" : "tr", {}, h("td", {}, checkbox), columns.map(([, , cell]) => h("td", {}, cell(flatIndex))));
  });
  return h("table", {}, h("thead", {}, h("tr", {}, h("th"), header)), h("tbody", {}, rows));
}

function renderAccuracyRow(name, colour, value, ...marks) {
  return h("div.accuracy", {}, h("span.quiet", {}, name), h(`div.track.${colour}`, {}, marks), h(`span.value.${colour}`, {}, value));
}

function createMarker(tag, from, to = from) {
  const element = h(tag);
  Object.assign(element.style, { left: `${100 * from}%`, ...(to > from && { width: `${100 * (to - from)}%` }) });
  return element;
}

function renderAccuracies(effect, controls, damage) {
  const renderMeasured = (name, colour, [accuracy, low, high]) => {
    const value = [h("b", {}, formatPercent(accuracy)), h("span.quiet", {}, ` ${(100 * low).toFixed(0)} to ${(100 * high).toFixed(0)}`)];
    return renderAccuracyRow(name, colour, value, createMarker("i.interval", low, high), createMarker("i.point", accuracy));
  };
  const controlAccuracies = controls.filter((response) => response.data).map(({ data }) => data.accuracy);
  const failed = controls.find((response) => response.error);
  const mean = controlAccuracies.length === controls.length ? h("b", {}, formatPercent(controlAccuracies.reduce((a, b) => a + b) / controlAccuracies.length)) : failed ? "–" : renderPlaceholder({});
  return [
    renderMeasured("intact", "intact", effect.intact),
    renderMeasured("switched off", "ablated", effect.ablated),
    renderAccuracyRow(`${controls.length} random sets`, "random", mean, ...controlAccuracies.map((accuracy) => createMarker("i.point", accuracy))),
    failed && renderPlaceholder(failed),
    h("div", {}, h("span.quiet", {}, "Drop "), effect.drop, h("span.quiet", {}, " · Loss on unrelated text "), damage.data ? h("span.damage", {}, `${damage.data.damage.toFixed(3)} nats per token`) : renderPlaceholder(damage)),
    ...effect.warnings.map((warning) => h("div.error", {}, warning)),
  ];
}

function renderPairTable(effect) {
  const formatMargin = (margin) => `${margin > 0 ? "+" : "−"}${Math.abs(margin).toFixed(1)}`;
  const rows = effect.pairs.map(({ good, bad, answers, before, after }) => {
    const changeClass = before > 0 && after <= 0 ? ".flipped" : before <= 0 && after > 0 ? ".recovered" : "";
    const answerNote = answers ? h("span.quiet", {}, ` → ${answers[0]}, not ${answers[1]}`) : null;
    const sides = [h("td", { dir: "auto" }, renderMarkedText(good), answerNote), h("td.quiet", { dir: "auto" }, renderMarkedText(bad))];
    return h(`tr${changeClass}`, {}, sides, h("td.margin", {}, `${formatMargin(before)} → ${formatMargin(after)}`));
  });
  const header = ["good", "bad", "margin (nats)"].map((name) => h("th", {}, name));
  return h("table", {}, h("thead", {}, h("tr", {}, header)), h("tbody", {}, rows));
}

const renderTopTokens = (tokens) => tokens.map(([token, probability]) => h("span.next", {}, h("span.token", {}, token), h("span.quiet", {}, ` ${formatPercent(probability)}`)));

function renderGeneration({ prompt, intact, ablated, next, tokens, units }) {
  const renderRow = (name, text, topTokens) => h("tr", {}, h("td.quiet", {}, name), h("td.text", { dir: "auto" }, h("span.quiet", {}, prompt), h("b", {}, text.replaceAll("\n", " ↵ ")), h("div", {}, h("span.quiet", {}, "next word: "), renderTopTokens(topTokens))));
  const unitRows = units.map(([name, values]) => {
    const maxMagnitude = Math.max(...values.map(Math.abs), 1);
    const segments = tokens.map((token, position) => {
      const piece = h("span.token", { title: formatNumber(values[position]) }, token);
      piece.style.background = `rgba(${values[position] > 0 ? "0,158,115" : "204,121,167"},${(0.8 * Math.abs(values[position])) / maxMagnitude})`;
      return piece;
    });
    return h("tr", {}, h("td.quiet", {}, name), h("td", { dir: "auto" }, segments));
  });
  const legend = h("tr", {}, h("td"), h("td.quiet", {}, "The first selected units, token by token. Green is positive and purple negative."));
  return h("table", {}, h("tbody", {}, renderRow("intact", intact, next[0]), renderRow("switched off", ablated, next[1]), legend, unitRows));
}

function renderSteering({ direction, classes, prompt, next }) {
  const description = `Adds the ${direction} to every token: to the left is “${classes[0]}”, and to the right “${classes[1]}”.`;
  return [h("p.quiet", {}, description), h("p", { dir: "auto" }, `${prompt} … `, renderTopTokens(next))];
}

function renderUnitCard(card) {
  const renderRows = (name) => card[name].map(({ sentence, label, value }, i) => h("tr", {}, h("td.quiet", {}, i ? "" : name), h("td.margin", {}, formatNumber(value)), h(`td.${label}`, {}, label), h("td", { dir: "auto" }, sentence)));
  const legend = h("caption.quiet", {}, `Mean ${formatNumber(card.means[0])} on good, ${formatNumber(card.means[1])} on bad. The table has the highest and lowest activations, read ${card.read} as for the contrast. The unit may be more active elsewhere.`);
  return h("div.columns", {}, createHistogram(card), h("table", {}, legend, h("tbody", {}, renderRows("most"), renderRows("least"))));
}

function renderComparison(ranking, other, view, { open, pick }) {
  const k = Math.min(view.k, ranking.order.length);
  const { canvas, shared } = createScatterPlot(ranking, other, k, [view.phenomenon, view.other], open);
  const facts = [
    h("p.shared", {}, h("b", {}, `${shared.length} of the top ${k}`), ` are shared; chance is ${formatNumber((k * k) / ranking.values.length)}. Spearman's rho over all units is ${other.correlation}.`),
    h("p.quiet", {}, "Top in ", h("span.good", {}, view.phenomenon), ", in ", h("span.bad", {}, view.other), ", or in ", h("b", {}, "both"), "."),
    h("p", {}, shared.slice(0, TABLE_ROWS).map((flatIndex) => h("button.link.chip", { onclick: () => open(flatIndex) }, formatUnitName(ranking, flatIndex)))),
    shared.length > 0 && h("button", { onclick: () => pick(shared) }, "Select the shared units"),
  ];
  return h("div.columns", {}, canvas, h("div.wide", {}, facts));
}
