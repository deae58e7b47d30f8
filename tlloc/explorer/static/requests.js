// Requests the panels that the view needs. A response is cached under the view fields that it depends on,
// and is displayed only while they match, so a stale response is never shown.

const RANKING_FIELDS = ["phenomenon", "site", "ranking", "statistic"];
const MAX_TOP_UNITS = 2000; // a ranking includes this many top units, or all selected ones if that is more
const getRankingKey = (view) => [...RANKING_FIELDS.map((key) => view[key]), Math.max(view.k, MAX_TOP_UNITS)];
const getSelectionKey = (view) => (view.picked ? [view.phenomenon, view.site, view.picked, view.picked_on] : [...RANKING_FIELDS.map((key) => view[key]), view.k]);
const getAblationKey = (view) => (view.picked?.length === 0 ? null : [...getSelectionKey(view), view.tested_on]);
const getUnitKey = (view) => (view.unit === null ? null : [view.phenomenon, view.site, view.unit]);
const deferPanel = (getKeyParts) => ({ getKeyParts, queue: "model", after: "ablation" });

// In order of priority. `getKeyParts` returns null if the view does not need the panel.
const PANELS = {
  ranking: { getKeyParts: getRankingKey, queue: "quick" },
  card: { getKeyParts: getUnitKey, queue: "quick" },
  comparison: { getKeyParts: (view) => view.other && [...getRankingKey(view), view.other], queue: "quick" },
  code: { getKeyParts: (view) => [view.phenomenon, view.other, view.unit, ...getSelectionKey(view), ...RANKING_FIELDS.map((key) => view[key]), view.k, view.tested_on], queue: "quick", onDemand: true },
  ablation: { getKeyParts: getAblationKey, queue: "model", after: "ranking" },
  circuit: { getKeyParts: (view) => [view.phenomenon], queue: "model", after: "ranking", onDemand: true },
  faithfulness: { getKeyParts: (view) => [view.phenomenon, view.cut], queue: "model", after: "circuit", onDemand: true },
  steering: { getKeyParts: (view) => [view.phenomenon, view.tested_on, view.prompt, view.strength], queue: "model", onDemand: true },
  page: { getKeyParts: getUnitKey, queue: "model", after: "card", isDebounced: true },
  ...Object.fromEntries([0, 1, 2, 3].map((index) => [`control${index}`, { ...deferPanel(getAblationKey), isDebounced: true }])),
  generation: { ...deferPanel((view) => getAblationKey(view) && [...getAblationKey(view), view.prompt]), isDebounced: true },
  damage: { ...deferPanel(getAblationKey), isDebounced: true },
};
// The model cannot be interrupted, so requests for secondary panels are debounced.
const DEBOUNCE_MS = 500;
const MAX_CACHED_RESPONSES = 200;

class Requests {
  // `sendRequest` sends a message and resolves to its response. Without it, there is no kernel.
  constructor(sendRequest, onChange) {
    Object.assign(this, { sendRequest, onChange, answers: new Map(), busyQueues: new Set(), demandedPanels: new Set(), changeTime: 0 });
  }

  key(panel, view) {
    const parts = this.availablePanels.includes(panel) && PANELS[panel].getKeyParts(view);
    return parts ? JSON.stringify([this.epoch, panel, parts]) : null;
  }

  // Returns {data}, {error}, {} while the request is pending, or null if the view has no such panel.
  get(panel) {
    const key = this.key(panel, this.view);
    if (key && this.isDisconnected) return { error: "The kernel has stopped. Run the cell again." };
    const missing = this.sendRequest ? {} : { error: "This was not saved with the page: it needs a live kernel." };
    return key && (this.answers.get(key) ?? missing);
  }

  cacheResponse(key, response) {
    for (const [name, Type] of [["values", Float32Array], ["order", Int32Array]]) {
      if (response.data?.[name]) response.data[name] = decodeArray(response.data[name], Type);
    }
    this.answers.set(key, response);
    if (this.answers.size > MAX_CACHED_RESPONSES) this.answers.delete(this.answers.keys().next().value);
  }

  setView(view, { isDragging = false } = {}) {
    Object.assign(this, { view, isDragging, changeTime: performance.now() });
    for (const [key, response] of this.answers) if (response.error && this.sendRequest) this.answers.delete(key);
    this.dispatchRequests();
  }

  get isLoading() {
    return Object.keys(PANELS).some((panel) => this.needsRequest(panel));
  }

  needsRequest(panel) {
    const { after, onDemand } = PANELS[panel];
    const response = this.get(panel);
    const isUnblocked = !after || this.get(after)?.data;
    return response && !response.data && !response.error && isUnblocked && (!onDemand || this.demandedPanels.has(panel));
  }

  dispatchRequests() {
    clearTimeout(this.timer);
    for (const [panel, { queue, isDebounced }] of Object.entries(PANELS)) {
      // While a slider is dragged, its intermediate values are not sent to the model.
      if (this.busyQueues.has(queue) || !this.needsRequest(panel) || (this.isDragging && queue === "model")) continue;
      const delay = isDebounced ? this.changeTime + DEBOUNCE_MS - performance.now() : 0;
      if (delay > 0) {
        this.timer = setTimeout(() => this.dispatchRequests(), delay);
        break;
      }
      const key = this.key(panel, this.view);
      this.busyQueues.add(queue);
      this.sendRequest({ panel, queue, view: this.view }).then((response) => {
        this.busyQueues.delete(queue);
        this.cacheResponse(key, response);
        this.dispatchRequests();
        this.onChange();
      });
    }
  }
}

function decodeArray(base64, Type) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Type(bytes.buffer);
}
