// A heat map of layers by step, and the chosen layer's curve. sections/layers.py describes the data.

// So few would leave most of a tall column empty.
const FEW_LAYERS = 16;

// Lightness rises steadily from blue to yellow, so the order shows without telling hues apart.
const heatColour = (share) =>
  `oklch(${(0.3 + 0.62 * share).toFixed(3)} ${(0.09 + 0.07 * share).toFixed(3)} ${(290 - 185 * share).toFixed(1)})`;

function showLayers(section) {
  const runs = dataIn(section.querySelector("#layer-data"));
  const controls = Object.fromEntries([...section.querySelectorAll(".controls > *")].map((node) => [node.name, node]));
  const [heat, ramp] = [".heat", ".ramp"].map((name) => section.querySelector(name));
  const [byLayer, byStep] = [...section.querySelectorAll(".chart")].map((figure) => new LineChart(figure));
  const isNumber = (value) => typeof value === "number";
  const isBroken = (value) => typeof value === "string";
  const layersOf = (run) =>
    run.kinds[controls.kind.value].map(([name, ...series]) => ({ name, values: series[controls.statistic.selectedIndex] }));
  let chosen;

  function makeLine(key, places, values) {
    const where = (test) => places.filter((_, index) => test(values[index]));
    return { key, x: where(isNumber), y: values.filter(isNumber), gaps: where(isBroken) };
  }

  function showChart(chart, title, data) {
    const caption = chart.plot.previousElementSibling;
    caption.querySelector("bdi").textContent = title;
    caption.querySelector("small").textContent = `${controls.kind.value}, ${controls.statistic.value.toLowerCase()}`;
    chart.show(data);
  }

  // The heat map scrolls, so this is where the whole model is seen at once.
  function showAll(names) {
    const lines = runs.map((run) => {
      const last = new Map(layersOf(run).map(({ name, values }) => [name, values.at(-1)]));
      return makeLine(run.key, [...names.keys()], names.map((name) => last.get(name)));
    });
    showChart(byLayer, "Last value of each layer", { names, lines });
    byLayer.onChoice = (index) => {
      choose(names[index]);
      heat.scrollTop = index * heat.firstChild.offsetHeight - heat.clientHeight / 2;
    };
  }

  function choose(name) {
    chosen = name;
    for (const row of heat.children) row.setAttribute("aria-current", row.dataset.name === name);
    const lines = runs.flatMap((run) => {
      const values = layersOf(run).find((layer) => layer.name === name)?.values;
      return values ? [makeLine(run.key, run.steps, values)] : [];
    });
    showChart(byStep, name ?? "", { xLabel: "step", lines });
  }

  function makeRow({ name, values }, steps, colourOf) {
    const edge = (index) => `${(100 * index) / values.length}%`;
    const stops = values.map((value, index) => `${colourOf(value)} ${edge(index)} ${edge(index + 1)}`);
    const strip = html("i", { style: `background: linear-gradient(90deg, ${stops})` });
    const label = html("span", { class: "name", title: name }, html("bdi", { dir: "ltr" }, name));
    const last = html("span", { class: "number" }, formatNumber(values.at(-1), 3));
    const row = html("button", { type: "button", class: "layer", "data-name": name }, label, strip, last);
    row.addEventListener("click", () => choose(name));
    const showValue = (event) => {
      const index = clamp(Math.floor((event.offsetX / strip.clientWidth) * values.length), 0, values.length - 1);
      readOut.show(event.clientX, event.clientY, name, [[`step ${formatNumber(steps[index])}`, formatNumber(values[index])]]);
    };
    for (const type of ["pointermove", "click"]) strip.addEventListener(type, showValue);
    onLeaving(strip, () => readOut.hide());
    return row;
  }

  function update() {
    const options = [...controls.run.options];
    for (const [index, option] of options.entries()) option.disabled = option.hidden = hiddenKeys.has(runs[index].key);
    const shown = options.filter((option) => !option.disabled);
    if (shown.length && !shown.some((option) => option.selected)) shown[0].selected = true;
    const run = runs[controls.run.selectedIndex];
    const all = shown.length ? layersOf(run) : [];
    const layers = all.filter(({ name }) => name.toLowerCase().includes(controls.filter.value.trim().toLowerCase()));
    const lastSize = ({ values }) => (isBroken(values.at(-1)) ? Number.MAX_VALUE : Math.abs(values.at(-1)));
    layers.sort((a, b) => Number(controls.order.value) * (lastSize(a) - lastSize(b)));

    // The extremes are left off the ramp, or one dead layer would give all others the same colour.
    const values = layers.flatMap((layer) => layer.values);
    const sizes = values.filter((value) => isNumber(value) && value).map(Math.abs).sort((a, b) => a - b);
    const outliers = Math.floor(sizes.length / 50);
    const ends = [sizes[outliers], sizes.at(-1 - outliers)];
    const scale = makeScale(sizes.length ? ends : [1, 1], [0, 1], { log: true });
    const colourOf = (value) => {
      if (isNumber(value)) return heatColour(clamp(scale.pixel(Math.abs(value)), 0, 1));
      return isBroken(value) ? "var(--vermilion)" : "transparent";
    };

    section.querySelector(".layer-views").classList.toggle("few", all.length <= FEW_LAYERS);
    heat.parentNode.style.setProperty("--names", `${Math.max(12, ...all.map(({ name }) => name.length + 1))}ch`);
    heat.replaceChildren(...layers.map((layer) => makeRow(layer, run.steps, colourOf)));
    heat.scrollTop = 0;
    const count = layers.length === all.length ? `${all.length} layer${all.length === 1 ? "" : "s"}` : `${layers.length} of ${all.length}`;
    section.querySelector(".count").textContent = count;
    const span = [`step ${formatNumber(run.steps[0])}`, formatNumber(run.steps.at(-1))];
    section.querySelector(".span").replaceChildren(...span.map((text) => html("span", {}, text)));
    const [least, bar, most, broken] = ramp.children;
    [least.textContent, most.textContent] = ends.map((end) => formatNumber(end, 2));
    bar.style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(heatColour)})`;
    broken.hidden = !values.some(isBroken);
    showAll(layers.map(({ name }) => name));
    choose(layers.some(({ name }) => name === chosen) ? chosen : layers[0]?.name);
  }

  for (const [name, control] of Object.entries(controls)) remember(control, `layers ${name}`);
  section.querySelector(".controls").addEventListener("input", update);
  addEventListener("keyshidden", update);
  update();
}

document.querySelectorAll("#layers").forEach(showLayers);
