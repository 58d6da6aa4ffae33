// Sorts, filters and exports the tables.

const compareText = new Intl.Collator("en", { numeric: true }).compare;

/** Sorts a table by the column of `heading`. In both directions numbers come first, then text, then empty cells. */
function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.textContent.trim();
    const number = text ? Number(cell.dataset.value ?? text) : NaN;
    return { row, text, number, kind: Number.isFinite(number) ? 0 : text ? 1 : 2 };
  });
  keyed.sort((a, b) => a.kind - b.kind || sign * (a.kind ? compareText(a.text, b.text) : a.number - b.number));
  for (const { row } of keyed) body.append(row);
}

const wantedStatus = (status) => ["", status].includes(byId("status")?.value ?? "");

/** Hides whatever belongs to a cell that the filters leave out. An option's value lists the cells that it keeps. */
function filterCells() {
  const words = (byId("search")?.value ?? "").toLowerCase().split(/\s+/);
  const kept = all("#filters select").filter(({ value }) => value).map(({ value }) => new Set(value.split(" ")));
  for (const cell of CELLS) {
    const text = `${cell.key} ${cell.label} ${cell.note}`.toLowerCase();
    cell.matches = words.every((word) => text.includes(word)) && kept.every((some) => some.has(String(cell.index)));
  }
  for (const element of all("[data-cell]")) {
    const { cell, status } = element.dataset;
    element.hidden = !CELLS[cell].matches || Boolean(status && !wantedStatus(status));
  }
  byId("matching")?.replaceChildren(CELLS.filter(({ matches }) => matches).length);
}

function exportResults() {
  const fields = ["status", "actual", "unit", "expected", "tier", "reason"];
  const rows = CELLS.filter(({ matches }) => matches).flatMap(({ key, metrics }) =>
    metrics
      .filter(({ status }) => wantedStatus(status))
      .map((metric) => [key, metric.name, ...fields.map((field) => metric[field])]),
  );
  downloadCsv("results.csv", [["run", "metric", ...fields], ...rows]);
}
