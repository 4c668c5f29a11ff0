// A slider over the steps of each text, with every run's latest sample up to that step.

for (const card of document.querySelectorAll(".samples")) {
  const [slider, output, allButton] = ["input", "output", "button"].map((name) => card.querySelector(name));
  const stepOf = (figure) => Number(figure.dataset.step);
  const columns = [...card.querySelector(".columns").children].map((column) => [...column.querySelectorAll("figure")]);
  const steps = [...new Set(columns.flat().map(stepOf))].sort((a, b) => a - b);

  const update = () => {
    const step = steps[slider.value];
    slider.disabled = isPressed(allButton);
    card.classList.toggle("stacked", !isPressed(allButton));
    output.textContent = isPressed(allButton) ? "" : `step ${formatNumber(step)}`;
    for (const figures of columns) {
      const latest = figures.map(stepOf).findLast((other) => other <= step);
      for (const figure of figures) figure.classList.toggle("current", stepOf(figure) === latest);
    }
  };

  for (const control of [slider, output, allButton]) control.hidden = steps.length === 1;
  slider.max = steps.length - 1;
  slider.value = slider.max;
  output.style.width = `${`step ${formatNumber(steps.at(-1))}`.length}ch`;
  remember(slider, `sample ${card.querySelector("h3").textContent}`);
  slider.addEventListener("input", update);
  allButton.addEventListener("click", () => {
    press(allButton, !isPressed(allButton));
    update();
  });
  update();
}
