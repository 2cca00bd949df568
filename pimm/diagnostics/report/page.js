// The page is complete without this. It adds the filter, and the values under the pointer.
"use strict";

document.getElementById("filter")?.addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const chart of document.querySelectorAll(".chart")) {
    chart.hidden = !words.every((word) => chart.dataset.tag.toLowerCase().includes(word));
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".chart:not([hidden])");
    group.open = words.length > 0;
  }
});

for (const svg of document.querySelectorAll(".chart svg")) {
  const rows = svg.parentNode.querySelectorAll("li");
  const whole = (step) => step.toLocaleString("en");
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    svg.querySelector(".cursor").setAttribute("transform", `translate(${x})`);
    for (const row of rows) {
      const output = row.querySelector("output");
      row.points ??= JSON.parse(row.dataset.points);
      row.last ??= output.textContent;
      const [, first, last, mean] = row.points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
      const where = first === last ? `at ${whole(first)}` : `over ${whole(first)}–${whole(last)}`;
      output.textContent = `${mean ?? "not finite"} ${where}`;
    }
  });
  svg.addEventListener("pointerleave", () => {
    for (const row of rows) {
      if (row.last) row.querySelector("output").textContent = row.last;
    }
  });
}
