// What all of a page's scripts share. They are joined into one module.
// Users' text only ever becomes a text node or an attribute's value, never markup.

const dataIn = (script) => JSON.parse(script.textContent);
const keys = dataIn(document.getElementById("keys"));
const keyClasses = (key) => `colour-${key % 6} dashes-${Math.floor(key / 6) % 4}`;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function keyLabel(key) {
  const swatch = svg("svg", { class: `swatch ${keyClasses(key)}` }, svg("path", { d: "M0 5h22" }));
  return html("span", { class: "key" }, swatch, html("bdi", {}, keys[key].label));
}

const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const press = (button, pressed) => button.setAttribute("aria-pressed", pressed);

// A browser may refuse its storage, and the page then only forgets.
function stored(storage, name) {
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((store) => JSON.parse(store.getItem(`abreast ${name}`))),
    set: (value) => attempt((store) => store.setItem(`abreast ${name}`, JSON.stringify(value))),
  };
}
const storedForThisPage = (name) => stored("sessionStorage", `${location.pathname} ${name}`);

// The control keeps its value through Back and reloads. Left to the browser, that would come after the drawing.
function remember(control, name) {
  const store = storedForThisPage(name);
  const value = store.get();
  const isOffered = !control.options || [...control.options].some((option) => option.value === value);
  control.setAttribute("autocomplete", "off");
  if (value !== null && isOffered) control.value = value;
  control.addEventListener("input", () => store.set(control.value));
}

function formatNumber(value, digits = 5) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) {
    return Number(value.toPrecision(digits)).toExponential().replace("e+", "e");
  }
  const wholeDigits = Math.floor(Math.log10(size || 1)) + 1;
  return value.toLocaleString("en-US", { maximumSignificantDigits: Math.max(digits, wholeDigits) });
}

const readOut = {
  box: document.getElementById("read-out"),

  // Each row is a label, a value and perhaps a remark.
  show(x, y, title, rows, remarks = []) {
    const cells = rows.flatMap(([label, value, remark = ""]) => [
      html("span", {}, label), html("b", {}, value), html("small", {}, remark),
    ]);
    const below = remarks.map((remark) => html("p", { class: "aside" }, remark));
    this.box.replaceChildren(html("b", {}, title), html("div", {}, ...cells), ...below);
    this.box.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = this.box;
    const left = x + 16 + width < document.documentElement.clientWidth ? x + 16 : x - 16 - width;
    const top = y + 16 + height < innerHeight ? y + 16 : y - 16 - height;
    Object.assign(this.box.style, { left: `${Math.max(left, 8)}px`, top: `${Math.max(top, 8)}px` });
  },

  hide() {
    this.box.hidden = true;
  },
};
addEventListener("scroll", () => readOut.hide(), { capture: true, passive: true });

// A finger leaves as soon as it lifts, which is when its owner starts to read.
function onLeaving(node, leave) {
  node.addEventListener("pointerleave", (event) => event.pointerType === "touch" || leave());
  node.addEventListener("blur", leave);
}

// An element with data-title reads out its children's data-name and data-value.
for (const node of document.querySelectorAll("[data-title]")) {
  const rows = [...node.children].map(({ dataset }) => [dataset.name, dataset.value]);
  const show = (x) => readOut.show(x, node.getBoundingClientRect().bottom - 8, node.dataset.title, rows);
  for (const type of ["pointermove", "click"]) node.addEventListener(type, (event) => show(event.clientX));
  node.addEventListener("focus", () => show(node.getBoundingClientRect().left));
  onLeaving(node, () => readOut.hide());
}

// A table that is wider than its card says so, until it has been scrolled to its end.
for (const box of document.querySelectorAll(".scrolls:has(> table)")) {
  const cue = html("p", { class: "cue aside" }, "More columns to the right →");
  const update = () => {
    cue.hidden = box.scrollWidth <= box.clientWidth + 1;
    box.classList.toggle("goes-on", box.scrollLeft + box.clientWidth < box.scrollWidth - 1);
  };
  box.after(cue);
  box.tabIndex = 0;
  box.addEventListener("scroll", update, { passive: true });
  const observer = new ResizeObserver(update);
  for (const node of [box, box.firstElementChild]) observer.observe(node);
}

const theme = stored("localStorage", "theme");
document.documentElement.style.colorScheme = theme.get() ?? "";
document.getElementById("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  theme.set(style.colorScheme);
});
