// Builds the explorer's layout, holds its view, and connects it to a kernel or to saved responses.

class Explorer {
  // `kernel` has `sendRequest`, which awaits a response, and `sendMessage`. It is null in a saved page.
  constructor(root, kernel) {
    Object.assign(this, { kernel, id: Math.random() });
    this.requests = new Requests(kernel?.sendRequest, () => this.render());
    this.sorting = { column: "rank", sign: 1 };
    this.drawn = new Map();
    this.actions = {
      open: (unit) => {
        this.change({ unit });
        setTimeout(() => this.parts.unit.scrollIntoView({ block: "nearest", behavior: "smooth" }));
      },
      pick: (picked) => this.change({ picked, picked_on: [...new Set([...(this.view.picked ? this.view.picked_on : []), this.view.phenomenon])] }),
      toggle: (flatIndex) => this.actions.pick(this.selected.includes(flatIndex) ? this.selected.filter((other) => other !== flatIndex) : [...this.selected, flatIndex]),
      sort: (column) => {
        this.sorting = { column, sign: column === this.sorting.column ? -this.sorting.sign : 1 };
        this.render();
      },
    };
    root.append(this.build());
    // Prevent JupyterLab from handling key presses as shortcuts, except the save shortcut.
    this.element.onkeydown = (event) => {
      const isSaveShortcut = (event.ctrlKey || event.metaKey) && event.key === "s";
      // Toggled on Ctrl itself, since some front ends handle a key before this listener does.
      this.element.toggleAttribute("data-lm-suppress-shortcuts", !isSaveShortcut && !["Control", "Meta"].includes(event.key));
      if (!isSaveShortcut) event.stopPropagation();
    };
    this.element.onkeyup = () => this.element.toggleAttribute("data-lm-suppress-shortcuts", true);
    this.element.onkeyup();
    // A canvas must be repainted when the width or theme changes. No single event covers both, so poll.
    this.repaintTimer = setInterval(() => this.repaintIfRestyled(), 300);
  }

  build() {
    const createSelect = (key, getMoreChanges = () => ({})) => h("select", { disabled: !this.kernel, onchange: ({ target }) => this.change({ [key]: target.value || null, ...getMoreChanges(target.value) }) });
    const getSiteChanges = (site) => ({ picked: null, unit: null, statistic: site !== "head" && this.view.statistic === "multivariate" ? "welch_t" : this.view.statistic });
    const makeSlideHandler = (isDragging) => ({ target }) => this.change({ k: this.sizes[target.value], picked: null }, { isDragging });
    const makePasteHandler = (use) => async () => {
      const response = await this.kernel.sendRequest({ pasted: parts.pasted.value, use });
      parts.pasteError.replaceChildren(response.error ? renderPlaceholder(response) : "");
    };
    const parts = (this.parts = {
      phenomenon: createSelect("phenomenon", () => ({ cut: [] })),
      site: createSelect("site", getSiteChanges),
      ranking: createSelect("ranking"),
      statistic: createSelect("statistic", () => ({ ranking: "contrast" })),
      other: createSelect("other"),
      tested_on: createSelect("tested_on"),
      slider: h("input", { type: "range", min: 0, ariaLabel: "Top k", oninput: makeSlideHandler(true), onchange: makeSlideHandler(false) }),
      name: h("input", { type: "text", size: 9, placeholder: "L5.N1234", onchange: () => this.openNamedUnit() }),
      prompt: h("input.wide", { type: "text", disabled: !this.kernel, onchange: ({ target }) => this.change({ prompt: target.value.trim() || null }) }),
      pasted: h("textarea", { rows: 4, ariaLabel: "Your pairs", placeholder: "The keys are here. | The keys is here." }),
      strength: h("input", { type: "range", min: -3, max: 3, step: 0.25, onchange: ({ target }) => this.change({ strength: Number(target.value) }) }),
      status: h("span.status", { role: "status" }),
      ...Object.fromEntries(["caption", "count", "effectTitle", "accuracies", "pairsTitle", "generation", "unitTitle", "card", "page", "comparison", "pasteError", "pastedSets", "code", "circuit", "faithfulness", "steering"].map((name) => [name, h(`div.${name}`)])),
      table: h("div.units.scroll"),
      pairs: h("div.pairs.scroll"),
    });
    this.map = new UnitMap({
      onOpen: this.actions.open,
      onToggle: this.actions.toggle,
      onRange: (units, add) => this.actions.pick(add ? [...new Set([...this.selected, ...units])] : units),
    });
    const names = { phenomenon: "Phenomenon", site: "Site", ranking: "Ranking", statistic: "Statistic", other: "Compare with" };
    parts.effect = h("div.wide", {}, h("div.row", {}, parts.effectTitle, createLabel("Tested on", parts.tested_on)), parts.accuracies, parts.pairsTitle, parts.pairs, h("div.row", {}, createLabel("Type a sentence", parts.prompt)), parts.generation);
    parts.paste = h("details", {}, h("summary", {}, "Paste your own pairs"), parts.pasted, h("div.row", {}, h("button", { onclick: makePasteHandler("tested_on") }, "Test the selection on these"), h("button", { onclick: makePasteHandler("phenomenon") }, "Find units on half of these")), parts.pasteError, parts.pastedSets);
    parts.unit = h("section.unit", {}, parts.unitTitle, parts.card, parts.page);
    const makeToggleHandler = (...panels) => ({ target }) => {
      for (const panel of panels) this.requests.demandedPanels[target.open ? "add" : "delete"](panel);
      this.requests.dispatchRequests();
      this.render();
    };
    const legend = "Read upwards. Orange lines lead into a head's query, green into its key and blue into its value. Click a node to open it, and an edge to switch it off.";
    parts.tracing = h("details", { ontoggle: makeToggleHandler("circuit", "faithfulness") }, h("summary", {}, "Learn a circuit (for prompts; this takes a while)"), parts.faithfulness, h("p.quiet", {}, legend), parts.circuit);
    parts.steer = h("details", { ontoggle: makeToggleHandler("steering") }, h("summary", {}, "Steer a direction"), h("div.row", {}, createLabel("Strength", parts.strength)), parts.steering);
    return (this.element = h("div.tlloc-explorer.tex2jax_ignore.mathjax_ignore", {},
      !this.kernel && h("p.saved.quiet", {}, "This is a saved page. Its map, table and slider work; anything else needs the notebook."),
      h("div.row.choices", {}, Object.entries(names).map(([key, text]) => createLabel(text, parts[key])), parts.status),
      parts.caption,
      this.map.element,
      h("div.row", {}, h("span.quiet", {}, "Top k"), parts.slider, parts.count, createLabel("Open", parts.name)),
      h("div.columns", {}, parts.table, parts.effect),
      parts.comparison,
      parts.unit,
      parts.tracing,
      parts.steer,
      parts.paste,
      h("details", { ontoggle: makeToggleHandler("code") }, h("summary", {}, "Code for this view"), parts.code),
    ));
  }

  applySetup(setup) {
    // Ignore the echo of this display's changes, since its view may already be newer.
    if (setup.revision === this.setup?.revision && setup.author === this.id) return;
    this.setup = setup;
    Object.assign(this.requests, { availablePanels: setup.panels, epoch: setup.epoch });
    this.view = setup.view;
    this.requests.setView(this.view);
    this.render();
  }

  change(changes, options) {
    this.view = { ...this.view, ...changes };
    this.requests.setView(this.view, options);
    this.kernel?.sendMessage({ view: this.view, revision: this.setup.revision, author: this.id });
    // Render after the messages are sent, so that the kernel computes concurrently.
    this.element.setAttribute("aria-busy", true);
    setTimeout(() => this.render());
  }

  repaintIfRestyled() {
    const style = `${this.element.clientWidth} ${getComputedStyle(this.element).color}`;
    if (style === this.style) return;
    this.style = style;
    this.element.querySelectorAll("canvas").forEach((canvas) => canvas.paint?.());
    this.render();
  }

  openNamedUnit() {
    const { name } = this.parts;
    const ranking = this.requests.get("ranking").data;
    const [, layer, letter, index] = name.value.trim().toUpperCase().match(/^L(\d+)\.?([A-Z])(\d+)$/) ?? [];
    const isValidUnit = ranking && letter === ranking.letter && layer < ranking.shape[0] && index < ranking.shape[1];
    name.setCustomValidity(isValidUnit || !name.value ? "" : "This map has no such unit.");
    if (name.reportValidity() && isValidUnit) this.actions.open(layer * ranking.shape[1] + Number(index));
  }

  get selected() {
    return this.view.picked ?? [...(this.requests.get("ranking").data?.order.subarray(0, this.view.k) ?? [])];
  }

  // Rebuilds a part only if `inputs` have changed, which preserves its scroll position and the focus.
  fill(name, inputs, renderContents) {
    const previousInputs = this.drawn.get(name);
    if (previousInputs?.length === inputs.length && inputs.every((input, i) => input === previousInputs[i])) return;
    this.drawn.set(name, inputs);
    const part = this.parts[name];
    const [scrollTop, focused] = [part.scrollTop, part.contains(document.activeElement) && document.activeElement.ariaLabel];
    part.replaceChildren(...[renderContents()].flat().filter(Boolean));
    if (focused) [...part.querySelectorAll("input")].find((input) => input.ariaLabel === focused)?.focus({ preventScroll: true });
    part.scrollTop = scrollTop;
    part.querySelectorAll("canvas").forEach((canvas) => canvas.paint());
  }

  // Renders `panel`, or its placeholder, into the part `name`.
  show(name, panel, renderContents, ...dependencies) {
    const response = this.requests.get(panel);
    this.fill(name, [response?.data ?? response?.error ?? Boolean(response), ...dependencies], () => response && (response.data ? renderContents(response.data) : renderPlaceholder(response)));
  }

  render() {
    const ranking = this.requests.get("ranking").data;
    this.renderChoices();
    this.renderRanking(ranking);
    this.renderEffect();
    this.renderUnit(ranking);
    this.renderCircuitAndSteering();
    this.show("comparison", "comparison", (other) => ranking && h("section", {}, renderComparison(ranking, other, this.view, this.actions)), ranking, this.view.k);
    this.show("code", "code", ({ code }) => [h("pre", {}, code), navigator.clipboard && h("button", { onclick: () => navigator.clipboard.writeText(code) }, "Copy")]);
    const { isLoading } = this.requests;
    this.parts.status.replaceChildren(isLoading ? renderPlaceholder({}) : "");
    this.element.setAttribute("aria-busy", isLoading);
  }

  renderChoices() {
    const { parts, setup, view } = this;
    const phenomena = setup.phenomena.map((name) => [name, name]);
    const statistics = Object.entries(setup.statistics).filter(([name]) => name !== "multivariate" || view.site === "head");
    const isContrast = view.ranking === "contrast";
    setOptions(parts.phenomenon, phenomena, view.phenomenon);
    setOptions(parts.site, Object.entries(setup.sites), view.site);
    setOptions(parts.ranking, setup.rankings.map((name) => [name, name]), view.ranking);
    setOptions(parts.statistic, isContrast ? statistics : [["", "–"], ...statistics], isContrast ? view.statistic : "");
    setOptions(parts.other, [["", "–"], ...phenomena], view.other);
    setOptions(parts.tested_on, [["", "its held-out half"], ...phenomena], view.tested_on);
    parts.effect.hidden = !setup.panels.includes("ablation");
    parts.paste.hidden = parts.tracing.hidden = parts.steer.hidden = parts.effect.hidden || !this.kernel;
    this.fill("pastedSets", [setup.pasted.join()], () => setup.pasted.map((removed) => h("button", { onclick: () => this.kernel.sendMessage({ removed }) }, `Remove ${removed}`)));
  }

  renderRanking(ranking) {
    const { parts, view, selected } = this;
    const other = this.requests.get("comparison")?.data;
    const help = "Click to open, shift-click or drag to select.";
    this.show("caption", "ranking", ({ label, source }) => h("span.quiet", {}, h("b", {}, label), `: ${source}. ${help}`));
    this.map.canvas.style.visibility = ranking ? "" : "hidden";
    this.fill("table", [ranking, other, view.k, view.picked, view.unit, this.sorting], () => ranking && renderUnitTable(ranking, other, selected, view, this.sorting, this.actions));
    if (!ranking) return parts.count.replaceChildren();
    this.map.update(ranking, selected, view.unit);
    // Roughly logarithmic, with the present k among the stops.
    const stops = [1, 2, 3, 5, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 500, 750, 1000, 1500, 2000, view.k];
    if (!this.requests.isDragging) this.sizes = [...new Set(stops.map((k) => Math.min(k, ranking.order.length)))].sort((a, b) => a - b);
    Object.assign(parts.slider, { max: this.sizes.length - 1, value: this.sizes.indexOf(Math.min(view.k, ranking.order.length)) });
    const fraction = `${formatNumber((100 * selected.length) / ranking.values.length)}%`;
    parts.count.replaceChildren(h("b", {}, formatCount(selected.length, "unit")), ` selected${view.picked ? " by hand" : ""} (${fraction})`);
  }

  renderEffect() {
    const { requests, parts } = this;
    const controls = [0, 1, 2, 3].map((index) => requests.get(`control${index}`));
    const [effect, damage] = [requests.get("ablation"), requests.get("damage")];
    const states = [...controls, damage].map((response) => response?.data ?? response?.error);
    parts.effectTitle.replaceChildren(h("b", {}, effect ? "Accuracy, with its 95% interval" : "Select units to switch them off"));
    const rankingError = requests.get("ranking").error;
    this.show("accuracies", "ablation", (data) => renderAccuracies(data, controls, damage), ...states);
    this.fill("pairsTitle", [effect?.data], () => effect?.data && [h("b", {}, `${formatCount(effect.data.flipped, "pair")} flipped`), h("span.quiet", {}, ` of ${effect.data.pairs.length}, and ${effect.data.recovered} turned right`)]);
    this.fill("pairs", [effect?.data], () => effect?.data && renderPairTable(effect.data));
    this.show("generation", "generation", renderGeneration);
    parts.accuracies.style.visibility = rankingError ? "hidden" : "";
    parts.generation.style.visibility = rankingError || effect?.error ? "hidden" : "";
    parts.prompt.placeholder = requests.get("generation")?.data?.prompt ?? "";
  }

  renderCircuitAndSteering() {
    const { cut, strength } = this.view;
    const onToggle = (edge) => this.change({ cut: cut.includes(edge) ? cut.filter((other) => other !== edge) : [...cut, edge] });
    const onOpen = ({ site, unit }) => {
      if (site !== this.view.site) this.change({ site, picked: null, unit: null, statistic: "welch_t" });
      this.actions.open(unit);
    };
    this.show("circuit", "circuit", (data) => renderCircuitGraph(data, cut, { onOpen, onToggle }), cut.join());
    this.show("faithfulness", "faithfulness", ({ faithfulness, error, pairs }) => h("p", {}, `With ${formatCount(cut.length, "edge")} switched off, the circuit alone restores `, h("b", {}, formatPercent(faithfulness)), ` of the gap between good and bad, on ${pairs} held-out pairs. Its error is ${error.toFixed(2)}.`));
    this.parts.faithfulness.hidden = !this.requests.get("circuit")?.data;
    this.parts.strength.value = strength;
    this.show("steering", "steering", renderSteering);
  }

  renderUnit(ranking) {
    const { unit } = this.view;
    this.parts.unit.hidden = unit === null;
    const isSelected = this.selected.includes(unit);
    this.fill("unitTitle", [ranking, unit, isSelected], () => ranking && unit !== null && h("div.row", {},
      h("b.name", {}, formatUnitName(ranking, unit)),
      h("span.quiet", {}, `${ranking.label} ${formatNumber(ranking.values[unit])}`),
      !this.parts.effect.hidden && h("button", { onclick: () => this.actions.pick([unit]) }, "Switch off only this"),
      h("button", { onclick: () => this.actions.toggle(unit) }, isSelected ? "Deselect" : "Select"),
      h("button", { onclick: () => this.actions.open(null) }, "Close"),
    ));
    // The card loads first, and is replaced by the full page, whose text Python has escaped.
    const page = this.requests.get("page");
    this.parts.card.hidden = Boolean(page?.data);
    this.show("card", "card", renderUnitCard);
    this.show("page", "page", ({ html }) => h("div", { innerHTML: html }));
    this.parts.page.hidden = Boolean(!this.kernel && page?.error);
  }
}

function mountSavedPage(root, { setup, answers }) {
  const explorer = new Explorer(root, null);
  Object.assign(explorer.requests, { availablePanels: setup.panels, epoch: setup.epoch });
  for (const { panel, view, ...response } of answers) explorer.requests.cacheResponse(explorer.requests.key(panel, view), response);
  explorer.applySetup(setup);
}

export default {
  render({ model, el }) {
    // Responses are broadcast to all displays of the widget, so each display prefixes its request ids.
    const [pendingRequests, prefix] = [new Map(), Math.random()];
    let requestCount = 0;
    const sendMessage = (message) => {
      try {
        model.send(message);
      } catch {
        handleDisconnect();
      }
    };
    const handleDisconnect = () => {
      explorer.requests.isDisconnected = true;
      setTimeout(() => explorer.render());
    };
    const sendRequest = (message) =>
      new Promise((resolve) => {
        const id = `${prefix}/${requestCount++}`;
        pendingRequests.set(id, resolve);
        sendMessage({ ...message, id });
      });
    const explorer = new Explorer(el, { sendRequest, sendMessage });
    // Some front ends drop messages from a kernel's worker threads, so poll for overdue responses.
    let [isPolling, previousIds] = [false, []];
    const pollTimer = setInterval(async () => {
      const awaited = previousIds.filter((id) => pendingRequests.has(id));
      previousIds = [...pendingRequests.keys()];
      if (isPolling || !awaited.length) return;
      isPolling = true;
      await sendRequest({ awaited });
      isPolling = false;
    }, 300);
    model.on("comm:close", handleDisconnect);
    model.on("msg:custom", ({ id, ...response }) => {
      pendingRequests.get(id)?.(response);
      pendingRequests.delete(id);
    });
    model.on("change:_setup", () => explorer.applySetup(model.get("_setup")));
    explorer.applySetup(model.get("_setup"));
    return () => [explorer.repaintTimer, pollTimer].forEach(clearInterval);
  },
};
