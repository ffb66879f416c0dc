"use strict";
const { figures, columns, rows } = JSON.parse(document.getElementById("data").textContent);
const trialSection = document.getElementById("trials");
const MAX_VISIBLE_ROWS = 500;

function appendElement(parent, tagName, text = "") {
  const element = parent.appendChild(document.createElement(tagName));
  element.textContent = text;
  return element;
}

const plotContainers = figures.map((figure) => {
  const section = trialSection.parentNode.insertBefore(document.createElement("section"), trialSection);
  section.className = figure.isWide ? "wide" : "";
  appendElement(section, "h2", figure.title);
  appendElement(section, "p", figure.note || "");
  return appendElement(section, "div");
});
// A plot's width depends on the page layout, so all sections are inserted before any plot is drawn.
figures.forEach((figure, index) => {
  if (!figure.data) return;
  const layout = { height: 320, legend: { orientation: "h", y: 1, yanchor: "bottom" }, hoverlabel: { namelength: -1 }, ...figure.layout };
  layout.margin = { t: 30, r: 10, b: 45, l: 60, ...layout.margin };
  Plotly.newPlot(plotContainers[index], figure.data, layout, { responsive: true, displayModeBar: false });
});

function formatValue(value) {
  if (value === null) return "";
  if (typeof value === "number") return Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(5)));
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

function renderRows() {
  const tableBody = trialSection.querySelector("tbody");
  tableBody.replaceChildren();
  for (const row of rows.slice(0, MAX_VISIBLE_ROWS)) {
    const rowElement = appendElement(tableBody, "tr");
    for (const value of row) appendElement(rowElement, "td", formatValue(value)).title = formatValue(value);
  }
}

function sortRows(header, columnIndex) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const sibling of header.parentNode.children) sibling.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  rows.sort(({ [columnIndex]: a }, { [columnIndex]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : formatValue(a).localeCompare(formatValue(b)));
  });
  renderRows();
}

columns.forEach((name, columnIndex) => {
  const header = appendElement(trialSection.querySelector("thead tr"), "th", name);
  header.onclick = () => sortRows(header, columnIndex);
});
trialSection.querySelector("p").textContent =
  "Best first. Click a column to sort." + (rows.length > MAX_VISIBLE_ROWS ? ` The first ${MAX_VISIBLE_ROWS} of ${rows.length} are shown.` : "");
renderRows();
