// Line charts in SVG, with read-outs, zoom and a log scale. charts.py describes their data.

const MOST_POINTS_WITH_DOTS = 30;
const MOST_MARKS_WITH_RULES = 8;
const charts = [];
const hiddenKeys = new Set();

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

  zoomTo(range) {
    this.zoom = range;
    this.unzoomButton.hidden = !range;
    this.draw();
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
    plot.addEventListener("dblclick", () => this.zoomTo(null));
    plot.addEventListener("pointerdown", (event) => {
      if (!this.x || event.button) return;
      if (event.pointerType === "touch") return this.point(pixelOf(event), event.clientY);
      this.dragStart = pixelOf(event);
      plot.setPointerCapture(event.pointerId);
    });
    plot.addEventListener("pointermove", (event) => this.x && this.point(pixelOf(event), event.clientY));
    plot.addEventListener("pointerup", (event) => {
      const [from, to] = extent([this.dragStart ?? pixelOf(event), pixelOf(event)]);
      this.dragStart = null;
      if (to - from > 8) this.zoomTo([this.x.value(from), this.x.value(to)]);
      else if (this.x) this.onChoice?.(this.places[this.pointed]);
    });
    plot.addEventListener("keydown", (event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!direction || !this.places?.length) return;
      event.preventDefault();
      const stride = event.shiftKey ? 20 : 1;
      const index = clamp((this.pointed ?? this.places.length) + direction * stride, 0, this.places.length - 1);
      this.point(this.x.pixel(this.places[index]), plot.getBoundingClientRect().top);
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
    this.places = [...everyX].filter(inView).sort((a, b) => a - b);
    const values = this.lines.flatMap((line) =>
      [line.y, line.low ?? [], line.high ?? []].flatMap((column) => column.filter((_, index) => inView(line.x[index]))),
    );
    const shown = values.filter(this.drawable);
    const say = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
    if (!this.places.length) {
      this.x = null;
      return this.plot.replaceChildren(svg("svg", {}, say("Nothing to show", width / 2, height / 2, "middle")));
    }

    [this.top, this.bottom, this.right] = [16, height - 30, width - 24];
    const range = shown.length ? extent(this.data.fromZero && !log ? [0, ...shown] : shown) : [1, 1];
    this.y = makeScale(range, [this.bottom, this.top], { log, margin: 0.05, keepZero: true });
    const yTicks = shown.length ? (log ? logTicks : linearTicks)(this.y.low, this.y.high, Math.round(height / 50)) : [];
    const yLabels = tickLabels(yTicks);
    this.left = 22 + 6.5 * Math.max(3, ...yLabels.map((label) => label.length));
    this.x = makeScale(this.zoom ?? [Math.min(0, this.places[0]), this.places.at(-1)], [this.left, this.right], { keepZero: true });
    const whole = this.places.every(Number.isInteger);
    const xTicks = linearTicks(this.x.low, this.x.high, Math.max(2, Math.round(width / 100)), whole ? 1 : 0);
    const xLabels = tickLabels(xTicks);

    const axes = [
      ...yTicks.map((tick) => svg("path", { class: "grid", d: `M${this.left} ${this.y.pixel(tick)}H${this.right}` })),
      ...yTicks.map((tick, index) => say(yLabels[index], this.left - 8, this.y.pixel(tick) + 4, "end")),
      svg("path", { class: "grid", d: `M${this.left} ${this.bottom}H${this.right}` }),
      ...xTicks.map((tick) => svg("path", { class: "grid", d: `M${this.x.pixel(tick)} ${this.bottom}v5` })),
      ...xTicks.map((tick, index) => say(xLabels[index], this.x.pixel(tick), this.bottom + 18, "middle")),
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
    this.pointed = nearestIndex(this.places, this.x.value(pixel));
    const place = this.places[this.pointed];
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
  for (const chart of charts) chart.draw();
}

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
