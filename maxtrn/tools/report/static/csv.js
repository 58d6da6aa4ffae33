// Writes CSV files for the reader to download.

/** Formats one field. Text that a spreadsheet would run as a formula gets an apostrophe before it. */
function csvField(value) {
  if (typeof value === "number") return String(value);
  if (value === null || value === undefined) return "";
  // Where the separator is a semicolon or a tab, a field can begin after one of those too.
  const text = visible(value).replace(/(^|[;\t\n])(?=[\s"]*[-=+@＝＋－＠])|^(?=\t)/g, "$1'");
  return `"${text.replaceAll('"', '""')}"`;
}

/** Downloads `rows` as a file. It starts with a byte-order mark, without which Excel does not read UTF-8. */
function downloadCsv(name, rows) {
  const lines = rows.map((row) => `${row.map(csvField).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv;charset=utf-8" }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Returns a row for each step from `from` to `to`, with a column for each name. A step logged twice has two rows. */
function curveRows(label, curves, names, from, to) {
  const rows = new Map();
  names.forEach((name, column) => {
    const curve = curves.get(name) ?? { steps: [] };
    const [start, end] = inView(curve, from, to);
    for (let index = start, repeat = 0; index < end; index++) {
      const step = curve.steps[index];
      repeat = step === curve.steps[index - 1] ? repeat + 1 : 0;
      const key = `${step} ${repeat}`;
      if (!rows.has(key)) rows.set(key, [label, step, ...names.map(() => null)]);
      rows.get(key)[column + 2] = curve.values[index];
    }
  });
  return [...rows.values()].sort((a, b) => a[1] - b[1]);
}
