// Compares the page with an earlier results.json, which the reader picks.

const CHANGES = ["worse", "changed", "better", "same"]; // In the table's order.

/** Returns the cells of a results.json. An error's message completes a sentence that starts with the file's name. */
async function readBaseline(file) {
  if (file.size > DATA.maxBytes) throw new Error(`is over ${DATA.maxBytes >> 20} MiB, which no results.json is`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  let found;
  try {
    found = JSON.parse(new TextDecoder(encoding).decode(bytes));
  } catch {
    throw new Error("is not JSON, or is cut short");
  }
  if (found?.format !== DATA.format) throw new Error("is not a results.json that maxtrn wrote");
  if (found.version > DATA.version) throw new Error("is from a later release of maxtrn");
  try {
    return found.cells.map(parseCell);
  } catch {
    throw new Error("is damaged");
  }
}

/** Returns one of `CHANGES`, and the change as a share of `old` if both are numbers. `tolerance` is in percent. */
function change(old, now, better, tolerance) {
  if (Object.is(old, now) || old === now) return ["same", Number.isFinite(now) ? 0 : null];
  if (!Number.isFinite(old) || !Number.isFinite(now)) return [Number.isFinite(old) ? "worse" : "changed", null];
  const share = (now - old) / Math.abs(old);
  if (Math.abs(share) * 100 <= tolerance + 1e-9) return ["same", share];
  if (!better) return ["changed", share];
  const hasImproved = better === "higher" ? now > old : now < old;
  return [hasImproved ? "better" : "worse", share];
}

/** The Baseline panel. It sets `cell.old` to the cell of the baseline that each cell is compared with. */
class Baseline {
  constructor(viewer) {
    this.viewer = viewer;
    byId("baseline-file").addEventListener("change", ({ target }) => this.load(target));
    byId("baseline-clear").addEventListener("click", () => this.use(null));
    byId("tolerance").addEventListener("input", () => this.show());
  }

  async load(input) {
    const [file] = input.files;
    if (!file) return;
    try {
      this.use(await readBaseline(file), file.name);
    } catch (error) {
      this.use(null);
      this.say(`${file.name} ${error.message}. Choose the results.json beside an earlier report.`, true);
    }
    input.value = ""; // So that choosing the same file again is a change.
  }

  /** Pairs the cells with `olds` by key. If no key matches and the baseline has one cell, all get that one. */
  use(olds, name) {
    const byKey = new Map(olds?.map((old) => [old.key, old]));
    const only = olds?.length === 1 && !CELLS.some(({ key }) => byKey.has(key)) ? olds[0] : undefined;
    for (const cell of CELLS) cell.old = only ?? byKey.get(cell.key);
    const listed = (cells) =>
      cells.slice(0, 5).map(({ key }) => key.slice(0, 200)).join("; ") + (cells[5] ? "; …" : "");
    const unpaired = CELLS.filter(({ old }) => !old);
    const unused = olds?.filter((old) => !CELLS.some((cell) => cell.old === old)) ?? [];
    this.name = olds && name;
    this.remarks = [
      only && `No name matches, so all are compared with ${listed([only])}.`,
      unpaired.length && `Not in the baseline: ${listed(unpaired)}.`,
      unused.length && `Only in the baseline: ${listed(unused)}.`,
    ].filter(Boolean);
    this.show();
    this.viewer.show();
  }

  say(text, isError = false) {
    byId("baseline-note").textContent = visible(text);
    byId("baseline-note").classList.toggle("fail", isError);
  }

  rows() {
    const tolerance = Math.max(0, byId("tolerance").valueAsNumber || 0);
    const rows = CELLS.filter((cell) => cell.matches && cell.old).flatMap((cell) => {
      const [olds, nows] = [cell.old, cell].map(({ metrics }) => new Map(metrics.map((it) => [String(it.name), it])));
      return [...new Set([...nows.keys(), ...olds.keys()])].map((name) => {
        const [old, now] = [olds, nows].map((side) => side.get(name)?.actual ?? null);
        const [word, share] = change(old, now, nows.get(name)?.better, tolerance);
        return { cell, name, old, now, word, share };
      });
    });
    const measured = rows.filter(({ old, now }) => old !== null || now !== null);
    return measured.sort((a, b) => CHANGES.indexOf(a.word) - CHANGES.indexOf(b.word));
  }

  show() {
    const rows = this.rows();
    const body = document.createDocumentFragment();
    for (const { cell, name, old, now, word, share } of rows) {
      const sign = share > 0 ? "+" : "";
      const percent = Number.isFinite(share) ? `${sign}${formatNumber(Number((100 * share).toFixed(1)))}%` : "";
      const words = [html("span", { class: `badge ${word}` }, word), cell.label, name].map((it) => html("td", {}, it));
      const numbers = [formatNumber(old), formatNumber(now), percent].map((it) => html("td", { class: "number" }, it));
      body.append(html("tr", { class: word === "worse" ? "fail" : "" }, ...words, ...numbers));
    }
    all("#baseline-table tbody")[0].replaceChildren(body);
    byId("baseline-table").hidden = !rows.length;
    byId("baseline-clear").hidden = !this.name;
    const counts = CHANGES.map((word) => `${rows.filter((row) => row.word === word).length} ${word}`).join(", ");
    this.say(this.name ? [`Against ${this.name}: ${counts}.`, ...this.remarks].join(" ") : "");
  }
}
