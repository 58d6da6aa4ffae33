// Keeps track of which metrics, cells and steps the charts show.

// Each metric's title, its unit and whether it is a timing, in the order in which the charts are shown.
const KNOWN_CURVES = new Map([
  ["reward", ["Reward", ""]],
  ["val_reward", ["Validation reward", ""]],
  ["completions/mean_length", ["Completions' length", "tokens"]],
  ["loss", ["Loss", ""]],
  ["val_loss", ["Validation loss", ""]],
  ["learning_rate", ["Learning rate", ""]],
  ["grad_norm", ["Gradient norm", ""]],
  ["tokens_per_second", ["Throughput", "tokens/s", true]],
  ["tokens", ["Tokens", "so far"]],
  ["tokens_per_second_per_device", ["Throughput per device", "tokens/s", true]],
  ["tflops_per_device", ["Compute per device", "TFLOP/s", true]],
  ["step_seconds", ["Step time", "s", true]],
  ["mfu", ["MFU", "fraction of peak", true]],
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

const isTaskScore = (name) => /^val_tasks\/.*\/(accuracy|score)$/.test(name);
const titleOf = (name) => KNOWN_CURVES.get(name) ?? [name, ""];

/** The panel of curves: its charts, and the controls that they share. */
class Viewer {
  constructor() {
    const found = new Set(CELLS.flatMap((cell) => [...cell.curves.keys()]));
    this.names = [...new Set([...KNOWN_CURVES.keys(), ...found])].filter((name) => found.has(name));
    const repeats = (name) => name === "tokens_per_second_per_device" && found.has("tokens_per_second");
    this.chosen = new Set(this.names.filter((name) => !repeats(name)).slice(0, FIRST_CHARTS));
    for (const name of this.names.filter(isTaskScore).slice(-FIRST_CHARTS)) this.chosen.add(name);
    this.zoomed = null;
    this.switched = new Map(); // Whether the reader has switched a cell on or off, by its index.
    const actions = { zoom: this.zoom.bind(this), stretch: this.stretch.bind(this), reset: this.reset.bind(this) };
    this.charts = new Map(this.names.map((name) => [name, new Chart(name, titleOf(name), actions)]));
    this.addChips();
    this.listen();
    this.keepView();
  }

  keepView() {
    keep("steps", () => this.zoomed?.join("~") ?? "", (text) => (this.zoomed = parseRange(text)));
    for (const [name, chart] of this.charts) {
      keep(`range-${name}`, () => chart.range?.join("~") ?? "", (text) => (chart.range = parseRange(text)));
    }
    // A comma in a name is written as %2C.
    const chosen = () => this.shownNames().map((name) => name.replaceAll(",", "%2C")).join(",");
    keep("charts", chosen, (text) => (this.chosen = new Set(text.split(",").map((it) => it.replaceAll("%2C", ",")))));
    for (const [name, isOn] of [["on", true], ["off", false]]) {
      const indexes = () => CELLS.map(({ index }) => index).filter((index) => this.switched.get(index) === isOn);
      keep(name, () => indexes().join(","), (text) => {
        for (const index of indexes()) this.switched.delete(index);
        for (const index of text.match(/\d+/g) ?? []) this.switched.set(Number(index), isOn);
      });
    }
  }

  /** Adds the buttons that switch each metric and each cell on and off. */
  addChips() {
    for (const name of this.names) {
      const chip = html("button", { title: name }, titleOf(name)[0]);
      chip.addEventListener("click", () => {
        if (!this.chosen.delete(name)) this.chosen.add(name);
        this.show();
      });
      byId("curve-choice").append(chip);
    }
    const choose = (cells, isOn) => {
      for (const cell of cells) this.switched.set(cell.index, isOn);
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
    byId("zoom-in").addEventListener("click", () => this.stretch(0.5));
    byId("zoom-out").addEventListener("click", () => this.stretch(2));
    byId("zoom-reset").addEventListener("click", () => this.reset());
    ["from", "to"].forEach((id, typed) => {
      byId(id).addEventListener("change", () => {
        const span = this.span();
        const ends = ["from", "to"].map((it, end) => (byId(it).value ? byId(it).valueAsNumber : span[end]));
        // The end that was typed stands. If it has passed the other, that one makes way.
        if (ends[0] >= ends[1]) ends[1 - typed] = span[1 - typed];
        this.zoom(...ends);
      });
    });
    byId("log").addEventListener("change", () => {
      for (const chart of this.charts.values()) chart.range = null;
      this.show();
    });
    byId("layout").addEventListener("change", () => this.show());
    byId("export-curves").addEventListener("click", () => this.export());
    let width = byId("charts").clientWidth;
    // The charts are redrawn on the next frame, because drawing can change the height of what is observed.
    new ResizeObserver(() => {
      const previous = width;
      width = byId("charts").clientWidth;
      if (width !== previous) requestAnimationFrame(() => this.show());
    }).observe(byId("charts"));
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

  /** Shows `factor` times as many steps, around `centre` or else around the middle. */
  stretch(factor, centre) {
    const [from, to] = this.steps();
    const fixed = centre ?? (from + to) / 2;
    this.zoom(fixed - (fixed - from) * factor, fixed + (to - fixed) * factor);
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
    // Unless the reader has said otherwise, the first few cells that the filters let through are on.
    const first = CELLS.filter((cell) => cell.matches && cell.curves.size).slice(0, FIRST_CELLS);
    for (const cell of CELLS) cell.isOn = this.switched.get(cell.index) ?? first.includes(cell);
    byId("charts").dataset.layout = byId("layout").value;
    const sources = this.sources();
    const names = this.shownNames();
    const [from, to] = this.steps();
    const isLog = byId("log").checked;
    const elements = names.map((name) => this.charts.get(name).element);
    const present = byId("charts").children;
    if (present.length !== elements.length || elements.some((element, index) => element !== present[index])) {
      byId("charts").replaceChildren(...elements);
    }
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
    for (const chip of byId("curve-choice").children) chip.setAttribute("aria-pressed", this.chosen.has(chip.title));
    byId("from").value = from;
    byId("to").value = to;
    // A button that was really disabled would lose the focus as it is pressed.
    byId("zoom-out").ariaDisabled = !this.zoomed;
    byId("zoom-reset").ariaDisabled = !this.zoomed && ![...this.charts.values()].some((chart) => chart.range);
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
        `Thinned from up to ${formatWhole(most)} steps to those with a stretch's highest or lowest value.`,
      isLog && drawn.some(hasNonPositive) && "A log scale leaves out zero and below.",
    ].filter(Boolean);
  }

  export() {
    const names = this.shownNames();
    const rows = this.sources().flatMap(({ key, curves }) => curveRows(key, curves, names, ...this.steps()));
    downloadCsv("curves.csv", [["run", "step", ...names], ...rows]);
  }
}
