// Builds elements. Strings always become text, never markup.

function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function createLabel(text, control) {
  control.setAttribute("aria-label", text);
  return h("label", {}, h("span.quiet", {}, text), control);
}

function setOptions(select, options, value) {
  const serializedOptions = JSON.stringify(options);
  if (select.renderedOptions !== serializedOptions) {
    select.replaceChildren(...options.map(([value, text]) => h("option", { value }, text)));
    select.renderedOptions = serializedOptions;
  }
  select.value = value ?? "";
}

function renderMarkedText(segments) {
  return segments.map(([text, differs]) => (differs ? h("mark", {}, text) : text));
}

const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const countDecimals = (value) => Math.min(Math.max(2 - Math.floor(Math.log10(Math.abs(value))), 0), 4);
const formatNumber = (value) => value.toFixed(countDecimals(value)).replace("-", "−");
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
