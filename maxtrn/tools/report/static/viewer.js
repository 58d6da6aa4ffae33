// Keeps track of which metrics, cells and steps the charts show.

// Each metric's title and unit, in the order in which the charts are shown.
const KNOWN_CURVES = new Map([
  ["loss", ["Loss", ""]],
  ["val_loss", ["Validation loss", ""]],
  ["learning_rate", ["Learning rate", ""]],
  ["grad_norm", ["Gradient norm", ""]],
  ["tokens_per_second", ["Throughput", "tokens/s"]],
  ["tokens", ["Tokens", "so far"]],
  ["tokens_per_second_per_device", ["Throughput per device", "tokens/s"]],
  ["tflops_per_device", ["Compute per device", "TFLOP/s"]],
  ["step_seconds", ["Step time", "s"]],
  ["mfu", ["MFU", "fraction of peak"]],
  ["memory_gib", ["Memory", "GiB"]],
  ["bpb", ["Bits per byte", ""]],
  ["val_bpb", ["Validation bpb", "bits per byte"]],
  ["val_perplexity", ["Perplexity", "of validation"]],
  ["val_tokens", ["Validation tokens", ""]],
  ["skipped_steps", ["Skipped steps", "so far"]],
]);
// How many are switched on when the page opens.
const FIRST_CHARTS = 6;
const FIRST_CELLS = 10; // There are ten colours.

const titleOf = (name) => KNOWN_CURVES.get(name) ?? [name, ""];

/** The panel of curves: its charts, and the controls that they share. */
class Viewer {
  constructor() {
    const found = new Set(CELLS.flatMap((cell) => [...cell.curves.keys()]));
    this.names = [...new Set([...KNOWN_CURVES.keys(), ...found])].filter((name) => found.has(name));
    const repeats = (name) => name === "tokens_per_second_per_device" && found.has("tokens_per_second");
    this.chosen = new Set(this.names.filter((name) => !repeats(name)).slice(0, FIRST_CHARTS));
    this.zoomed = null;
    const actions = { zoom: (from, to) => this.zoom(from, to), reset: () => this.reset() };
    this.charts = new Map(this.names.map((name) => [name, new Chart(name, titleOf(name), actions)]));
    this.addChips();
    this.listen();
  }

  /** Adds the buttons that switch each metric and each cell on and off. */
  addChips() {
    for (const name of this.names) {
      const chip = html("button", { title: name, "aria-pressed": this.chosen.has(name) }, titleOf(name)[0]);
      chip.addEventListener("click", () => {
        if (!this.chosen.delete(name)) this.chosen.add(name);
        chip.setAttribute("aria-pressed", this.chosen.has(name));
        this.show();
      });
      byId("curve-choice").append(chip);
    }
    const choose = (cells, isOn) => {
      for (const cell of cells) cell.isOn = isOn;
      this.show();
    };
    for (const cell of CELLS.filter(({ curves }) => curves.size)) {
      const note = cell.note && cell.note.length <= 80 ? [html("small", {}, cell.note)] : [];
      const words = [html("i", { class: `swatch ${cell.tone}` }), cell.label, ...note];
      cell.chip = html("button", { title: cell.key, "data-cell": cell.index }, ...words);
      cell.chip.addEventListener("click", () => choose([cell], !cell.isOn));
      byId("legend").append(cell.chip);
    }
    byId("legend").hidden = CELLS.length === 1;
    if (CELLS.length <= 3) return;
    const every = [true, false].map((isOn) => {
      const button = html("button", { class: "every" }, isOn ? "All" : "None");
      button.addEventListener("click", () => choose(CELLS, isOn));
      return button;
    });
    byId("legend").prepend(...every);
  }

  listen() {
    const stretch = (factor) => {
      const [from, to] = this.steps();
      this.zoom((from + to - (to - from) * factor) / 2, (from + to + (to - from) * factor) / 2);
    };
    byId("zoom-in").addEventListener("click", () => stretch(0.5));
    byId("zoom-out").addEventListener("click", () => stretch(2));
    byId("zoom-reset").addEventListener("click", () => this.reset());
    const typed = () => ["from", "to"].map((id, end) => (byId(id).value ? byId(id).valueAsNumber : this.span()[end]));
    for (const id of ["from", "to"]) byId(id).addEventListener("change", () => this.zoom(...typed()));
    byId("log").addEventListener("change", () => {
      for (const chart of this.charts.values()) chart.range = null;
      this.show();
    });
    byId("layout").addEventListener("change", ({ target }) => {
      byId("charts").dataset.layout = target.value;
      this.show();
    });
    byId("export-curves").addEventListener("click", () => this.export());
    let width = byId("charts").clientWidth;
    // The charts are redrawn on the next frame, because drawing can change the height of what is observed.
    new ResizeObserver(() => {
      const previous = width;
      width = byId("charts").clientWidth;
      if (width !== previous) requestAnimationFrame(() => this.show());
    }).observe(byId("charts"));
  }

  /** Switches on the first few cells that the filters let through, and switches off the rest. */
  refilter() {
    const first = CELLS.filter((cell) => cell.matches && cell.curves.size).slice(0, FIRST_CELLS);
    for (const cell of CELLS) cell.isOn = first.includes(cell);
    this.show();
  }

  /** Returns the baselines and then the cells that are drawn, so that the cells lie on top. */
  sources() {
    const shown = CELLS.filter((cell) => cell.matches && cell.isOn);
    const olds = new Map(shown.filter((cell) => cell.old).reverse().map(({ old, tone }) => [old, tone]));
    const baselines = [...olds].map(([{ key, curves }, tone]) => {
      const label = `baseline: ${shown.find((cell) => cell.key === key)?.label ?? key}`;
      return { key: `baseline: ${key}`, label, tone, curves, isBaseline: true };
    });
    return [...baselines, ...shown];
  }

  /** Returns the first and the last step of all that is drawn. They always differ. */
  span() {
    let from = Infinity;
    let to = -Infinity;
    for (const { curves } of this.sources()) {
      for (const { steps } of curves.values()) {
        from = Math.min(from, steps[0] ?? from);
        to = Math.max(to, steps.at(-1) ?? to);
      }
    }
    if (from > to) return [0, 1];
    return from === to ? [from - 1, to + 1] : [from, to];
  }

  steps() {
    return this.zoomed ?? this.span();
  }

  zoom(...ends) {
    const [first, last] = this.span();
    const from = Math.max(first, Math.min(Math.floor(Math.min(...ends)), last - 1));
    const to = Math.min(last, Math.max(Math.ceil(Math.max(...ends)), from + 1));
    this.zoomed = from === first && to === last ? null : [from, to];
    this.show();
  }

  reset() {
    this.zoomed = null;
    for (const chart of this.charts.values()) chart.range = null;
    this.show();
  }

  shownNames() {
    return this.names.filter((name) => this.chosen.has(name));
  }

  show() {
    const sources = this.sources();
    const names = this.shownNames();
    const [from, to] = this.steps();
    const isLog = byId("log").checked;
    const elements = names.map((name) => this.charts.get(name).element);
    if (byId("charts").children.length !== elements.length) byId("charts").replaceChildren(...elements);
    const drawn = [];
    for (const name of names) {
      const having = sources.filter(({ curves }) => curves.get(name)?.steps.length);
      const series = having.map(({ label, tone, isBaseline, curves }) => ({
        label,
        tone,
        isBaseline,
        ...curves.get(name),
      }));
      this.charts.get(name).show(series, from, to, isLog);
      drawn.push(...series);
    }
    for (const cell of CELLS) cell.chip?.setAttribute("aria-pressed", cell.isOn);
    byId("from").value = from;
    byId("to").value = to;
    byId("zoom-out").disabled = !this.zoomed;
    byId("zoom-reset").disabled = !this.zoomed && ![...this.charts.values()].some((chart) => chart.range);
    byId("chart-note").textContent = this.notes(drawn, isLog).join(" ");
  }

  notes(drawn, isLog) {
    const off = CELLS.filter((cell) => cell.matches && cell.curves.size && !cell.isOn).length;
    const most = Math.max(0, ...drawn.map(({ points }) => points || 0));
    const hasNonPositive = ({ values }) => values.some((value) => value !== null && value <= 0);
    return [
      !this.names.length && "No step was logged, so there are no curves.",
      this.names.length && !this.chosen.size && "Choose a metric above.",
      off && `${formatWhole(off)} of the runs above ${off > 1 ? "are" : "is"} switched off.`,
      drawn.some(({ isBaseline }) => isBaseline) && "Dashed lines are the baseline.",
      most &&
        `Thinned from up to ${formatWhole(most)} points, keeping the highest and lowest of each stretch of steps.`,
      isLog && drawn.some(hasNonPositive) && "A log scale leaves out zero and below.",
    ].filter(Boolean);
  }

  export() {
    const names = this.shownNames();
    const rows = this.sources().flatMap(({ key, curves }) => curveRows(key, curves, names, ...this.steps()));
    downloadCsv("curves.csv", [["run", "step", ...names], ...rows]);
  }
}
