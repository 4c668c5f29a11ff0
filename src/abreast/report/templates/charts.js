// Line charts in SVG, with read-outs, zoom and a log scale. charts.py describes their data.

const MOST_POINTS_WITH_DOTS = 30;
const MOST_MARKS_WITH_RULES = 8;
const charts = [];
const hiddenLabels = storedForThisPage("hidden");
const hiddenKeys = new Set([...keys.keys()].filter((key) => hiddenLabels.get()?.includes(keys[key].label)));

class LineChart {
  constructor(figure) {
    this.plot = figure.querySelector(".plot");
    this.logButton = figure.querySelector(".log");
    this.unzoomButton = figure.querySelector(".unzoom");
    this.listen();
    charts.push(this);
  }

  show(data) {
    this.data = data;
    press(this.logButton, spansMagnitudes(data));
    this.zoomTo(null);
  }

  // The range is widened to the points on either side if it has fewer than two, so there is always a line to see.
  zoomTo(range) {
    const all = range ? this.allPlaces : [];
    if (range && all.filter((x) => x >= range[0] && x <= range[1]).length < 2) {
      range = [all.findLast((x) => x < range[0]) ?? all[0], all.find((x) => x > range[1]) ?? all.at(-1)];
    }
    this.zoom = range;
    this.unzoomButton.hidden = !range;
    this.draw();
  }

  // It zooms around the place that was last pointed at.
  zoomBy(factor) {
    if (!this.x) return;
    const [first, last] = [this.allPlaces[0], this.allPlaces.at(-1)];
    const [low, high] = this.zoom ?? [first, last];
    const width = (high - low) * factor;
    if (width >= last - first) return this.zoomTo(null);
    const middle = this.pointedPlace >= low && this.pointedPlace <= high ? this.pointedPlace : (low + high) / 2;
    const start = clamp(middle - width / 2, first, last - width);
    this.zoomTo([start, start + width]);
  }

  // An arrow key goes to the next point, and takes the zoomed range along if that point lies outside it.
  stepBy(count) {
    const all = this.allPlaces;
    const from = this.pointedPlace === undefined ? all.indexOf(this.places.at(-1)) + 1 : nearestIndex(all, this.pointedPlace);
    const place = all[clamp(from + count, 0, all.length - 1)];
    const shift = this.zoom ? place - clamp(place, ...this.zoom) : 0;
    if (shift) this.zoomTo(extent([place, ...this.zoom.map((end) => end + shift)]));
    this.point(this.x.pixel(place), this.plot.getBoundingClientRect().top);
  }

  listen() {
    const { plot } = this;
    const pixelOf = (event) => clamp(event.clientX - plot.getBoundingClientRect().left, this.left, this.right);
    new ResizeObserver(() => this.draw()).observe(plot);
    this.logButton.addEventListener("click", () => {
      press(this.logButton, !isPressed(this.logButton));
      this.draw();
    });
    this.unzoomButton.addEventListener("click", () => this.zoomTo(null));
    this.plot.parentNode.querySelector(".zoom").addEventListener("click", () => this.zoomBy(1 / 2));
    plot.addEventListener("dblclick", () => this.zoomTo(null));
    plot.addEventListener("pointerdown", (event) => {
      if (!this.x || event.button) return;
      this.point(pixelOf(event), event.clientY);
      this.dragStart = pixelOf(event);
      plot.setPointerCapture(event.pointerId);
    });
    plot.addEventListener("pointermove", (event) => this.x && this.point(pixelOf(event), event.clientY));
    plot.addEventListener("pointercancel", () => {
      this.dragStart = null;
      this.overlay?.replaceChildren();
    });
    plot.addEventListener("pointerup", (event) => {
      const [from, to] = extent([this.dragStart ?? pixelOf(event), pixelOf(event)]);
      this.dragStart = null;
      if (to - from > 8) this.zoomTo([this.x.value(from), this.x.value(to)]);
      else if (this.x) this.onChoice?.(this.pointedPlace);
    });
    plot.addEventListener("keydown", (event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const factor = { "+": 1 / 2, "=": 1 / 2, "-": 2, 0: Infinity, Escape: Infinity }[event.key];
      if (!this.x || !(direction || factor) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (factor) this.zoomBy(factor);
      else this.stepBy(direction * (event.shiftKey ? 20 : 1));
    });
    onLeaving(plot, () => {
      this.overlay?.replaceChildren();
      readOut.hide();
    });
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.plot;
    if (!this.data || !width) return;
    const log = isPressed(this.logButton);
    this.lines = this.data.lines.filter((line) => !hiddenKeys.has(line.key));
    this.drawable = (value) => !log || value > 0;
    const inView = (x) => !this.zoom || (x >= this.zoom[0] && x <= this.zoom[1]);
    const everyX = new Set(this.lines.flatMap((line) => [...line.x, ...line.gaps]));
    this.allPlaces = [...everyX].sort((a, b) => a - b);
    this.places = this.allPlaces.filter(inView);
    if (this.zoom && !this.places.length && this.allPlaces.length) return this.zoomTo(this.zoom); // A run was hidden.
    const values = this.lines.flatMap((line) =>
      [line.y, line.low ?? [], line.high ?? []].flatMap((column) => column.filter((_, index) => inView(line.x[index]))),
    );
    const shown = values.filter(this.drawable);
    const say = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
    if (!this.places.length) {
      this.x = null;
      return this.plot.replaceChildren(svg("svg", {}, say("Nothing to show", width / 2, height / 2, "middle")));
    }

    [this.top, this.bottom, this.right] = [16, height - 42, width - 24];
    const range = shown.length ? extent(this.data.fromZero && !log ? [0, ...shown] : shown) : [1, 1];
    this.y = makeScale(range, [this.bottom, this.top], { log, margin: 0.05, keepZero: true });
    const yTicks = shown.length ? (log ? logTicks : linearTicks)(this.y.low, this.y.high, Math.round(height / 50)) : [];
    const yLabels = tickLabels(yTicks);
    this.left = 22 + 6.5 * Math.max(3, ...yLabels.map((label) => label.length));
    const start = this.data.xLabel === "workers" ? this.places[0] : Math.min(0, this.places[0]);
    this.x = makeScale(this.zoom ?? [start, this.places.at(-1)], [this.left, this.right], { keepZero: true });
    const whole = this.places.every(Number.isInteger);
    const xTicks = linearTicks(this.x.low, this.x.high, Math.max(2, Math.round(width / 100)), whole ? 1 : 0);
    const xLabels = tickLabels(xTicks);

    const axes = [
      ...yTicks.map((tick) => svg("path", { class: "grid", d: `M${this.left} ${this.y.pixel(tick)}H${this.right}` })),
      ...yTicks.map((tick, index) => say(yLabels[index], this.left - 8, this.y.pixel(tick) + 4, "end")),
      svg("path", { class: "grid", d: `M${this.left} ${this.bottom}H${this.right}` }),
      ...xTicks.map((tick) => svg("path", { class: "grid", d: `M${this.x.pixel(tick)} ${this.bottom}v5` })),
      ...xTicks.map((tick, index) => say(xLabels[index], this.x.pixel(tick), this.bottom + 18, "middle")),
      say(this.data.xLabel ?? "layer", (this.left + this.right) / 2, this.bottom + 34, "middle"),
    ];
    if (shown.length < values.length) axes.push(say("Zero and below are not shown", this.right, 11, "end"));
    // An inner <svg> clips what a zoom puts outside the axes.
    const [x, clipped] = [this.left - 4, this.right - this.left + 8];
    const frame = { x, width: clipped, height: this.bottom + 4, viewBox: `${x} 0 ${clipped} ${this.bottom + 4}` };
    const grouped = (draw) =>
      this.lines.map((line) => svg("g", { class: keyClasses(line.key), "data-key": line.key }, ...draw.call(this, line)));
    this.overlay = svg("g");
    const picture = svg("svg", frame, ...grouped(this.band), ...grouped(this.marks), ...grouped(this.stroke));
    this.plot.replaceChildren(svg("svg", {}, ...axes, picture, this.overlay));
  }

  // The pixels of the values that can be drawn.
  trace(line, values) {
    const pixels = (x, index) => [this.x.pixel(x).toFixed(1), clamp(this.y.pixel(values[index]), -1e5, 1e5).toFixed(1)];
    return line.x.flatMap((x, index) => (this.drawable(values[index]) ? [pixels(x, index)] : []));
  }

  band(line) {
    if (!line.low) return [];
    const outline = [...this.trace(line, line.high), ...this.trace(line, line.low).reverse()];
    return [svg("polygon", { class: "band", points: outline.join(" ") })];
  }

  stroke(line) {
    const points = this.trace(line, line.y);
    const dots = points.length <= MOST_POINTS_WITH_DOTS ? points : [];
    const crosses = [];
    let taken = -Infinity;
    for (const x of line.gaps.map(this.x.pixel)) {
      if (x - taken < 8) continue;
      crosses.push(`M${x - 3} ${this.top - 3}l6 6m0 -6l-6 6`);
      taken = x;
    }
    const dense = !this.zoom && this.lines.some((other) => other.x.length > this.right - this.left);
    return [
      svg("polyline", { class: dense ? "line dense" : "line", points: points.join(" ") }),
      ...dots.map(([cx, cy]) => svg("circle", { cx, cy, r: 3.2 })),
      svg("path", { class: "gap", d: crosses.join("") }),
    ];
  }

  // Data with `names` has things along its x axis, where the keys' marks have no place.
  marksOf(line) {
    return this.data.names ? [] : keys[line.key].marks;
  }

  marks(line) {
    const pixels = this.marksOf(line).map(([x]) => this.x.pixel(x));
    const few = this.lines.flatMap((other) => this.marksOf(other)).length <= MOST_MARKS_WITH_RULES;
    return [
      svg("path", { class: "mark", d: few ? pixels.map((x) => `M${x} ${this.top}V${this.bottom}`).join("") : "" }),
      svg("path", { class: "flag", d: pixels.map((x) => `M${x} ${this.bottom - 7}l4 7h-8z`).join("") }),
    ];
  }

  point(pixel, clientY) {
    const place = this.places[nearestIndex(this.places, this.x.value(pixel))];
    this.pointedPlace = place;
    const at = this.x.pixel(place);
    const near = (x, to = at) => Math.abs(this.x.pixel(x) - to) < 5;
    const shapes = [svg("path", { class: "cursor", d: `M${at} ${this.top}V${this.bottom}` })];
    const [rows, remarks] = [[], []];
    for (const line of this.lines) {
      const marks = this.marksOf(line).filter(([x]) => near(x, pixel));
      remarks.push(...marks.map(([, text]) => `▲ ${keys[line.key].label}: ${text}`));
      const index = nearestIndex(line.x, place);
      const [x, y] = [line.x[index], line.y[index]];
      if (x !== place && line.gaps.some((gap) => near(gap))) {
        rows.push([keyLabel(line.key), "not finite"]);
      } else if (near(x) || (place > line.x[0] && place < line.x.at(-1))) {
        const spread = line.low?.[index] < line.high?.[index] && `${formatNumber(line.low[index], 4)} to ${formatNumber(line.high[index], 4)}`;
        const elsewhere = x !== place && `at ${formatNumber(x)}`;
        rows.push([keyLabel(line.key), formatNumber(y, 10), [spread, elsewhere].filter(Boolean).join(", ")]);
        if (this.drawable(y)) {
          shapes.push(svg("circle", { class: keyClasses(line.key), cx: this.x.pixel(x), cy: this.y.pixel(y), r: 4 }));
        }
      }
    }
    if (this.dragStart) {
      const [from, to] = extent([this.dragStart, pixel]);
      shapes.push(svg("rect", { class: "selection", x: from, width: to - from, y: this.top, height: this.bottom - this.top }));
    }
    this.overlay.replaceChildren(...shapes);
    const title = this.data.names?.[place] ?? `${this.data.xLabel} ${formatNumber(place)}`;
    readOut.show(this.plot.getBoundingClientRect().left + pixel, clientY, title, rows, remarks.slice(0, 4));
  }
}

// On a linear scale, most of such a chart would lie flat along its floor.
function spansMagnitudes({ lines, fromZero }) {
  const positive = lines.every((line) => (line.low ?? line.y).every((value) => value > 0));
  const sorted = lines.map((line) => (line.high ?? line.y).toSorted((a, b) => a - b));
  return positive && !fromZero && sorted.some((values) => values.at(-1) > 20 * values[values.length >> 1]);
}

for (const script of document.querySelectorAll(".chart > script")) new LineChart(script.parentNode).show(dataIn(script));

const legendButtons = [...document.querySelectorAll(".legend button")];

function hideKeys(isHidden) {
  const hidden = [...keys.keys()].filter(isHidden);
  hiddenKeys.clear();
  for (const key of hidden) hiddenKeys.add(key);
  for (const button of legendButtons) press(button, !hiddenKeys.has(Number(button.dataset.key)));
  for (const node of document.querySelectorAll("[data-run]")) node.hidden = hiddenKeys.has(Number(node.dataset.run));
  for (const chart of charts) chart.draw();
  hiddenLabels.set(hidden.map((key) => keys[key].label));
  dispatchEvent(new Event("keyshidden"));
}
hideKeys((key) => legendButtons.length && hiddenKeys.has(key));

function emphasise(key) {
  for (const group of document.querySelectorAll(".plot [data-key]")) {
    group.classList.toggle("dimmed", key !== null && Number(group.dataset.key) !== key);
  }
}

for (const button of legendButtons) {
  const key = Number(button.dataset.key);
  button.addEventListener("click", () => hideKeys((other) => hiddenKeys.has(other) !== (other === key)));
  button.addEventListener("dblclick", () => {
    const alone = hiddenKeys.size === keys.length - 1 && !hiddenKeys.has(key);
    hideKeys((other) => !alone && other !== key);
  });
  button.addEventListener("pointerenter", () => emphasise(hiddenKeys.has(key) ? null : key));
  button.addEventListener("pointerleave", () => emphasise(null));
}
