// One metric by step. A series is {label, tone, steps, values, isOld}.

const MARGIN = { top: 12, right: 14, bottom: 22 };
const FEW_POINTS = 12; // So few are each drawn as a dot.
const DRAG_PIXELS = { across: 6, down: 30 };
const TIP_ROWS = 12;

/** The indexes of a series' points from step `from` to `to`, as [first, after the last]. */
const inView = ({ steps }, from, to) => [bisect(steps, from), bisect(steps, Math.floor(to) + 1)];

function extent(series, from, to, isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const one of series) {
    let [start, end] = inView(one, from, to);
    if (start === end && start > 0 && end < one.steps.length) [start, end] = [start - 1, end + 1];
    for (const value of one.values.slice(start, end)) {
      if (Number.isFinite(value) && !(isLog && value <= 0)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return low > high ? null : padded(low, high, isLog);
}

/** The indexes from `first` to `last` that can be seen: the ends, lowest and highest of each unbroken pixel's worth. */
function distinct({ steps, values }, first, last, x, drawable) {
  const kept = [];
  for (let start = first, end; start <= last; start = end) {
    let [low, high] = [start, start];
    const column = Math.round(x(steps[start]));
    for (end = start + 1; end <= last && drawable(start) && drawable(end) && Math.round(x(steps[end])) === column; end++) {
      if (values[end] < values[low]) low = end;
      if (values[end] > values[high]) high = end;
    }
    kept.push(...new Set([start, Math.min(low, high), Math.max(low, high), end - 1]));
  }
  return kept;
}

/** The line breaks at a gap and at a value that is not finite. A point with no neighbour becomes a dot. */
function trace(one, from, to, x, y, pixels) {
  const [start, end] = inView(one, from, to);
  const heights = (index) => (Number.isFinite(one.values[index]) ? y(one.values[index]) : NaN);
  const drawable = (index) => Number.isFinite(heights(index));
  const faults = new Map();
  let [line, dots] = ["", ""];
  const [first, last] = [Math.max(start - 1, 0), Math.min(end, one.steps.length - 1)];
  for (const index of distinct(one, first, last, x, drawable)) {
    const [step, value] = [one.steps[index], one.values[index]];
    if (drawable(index)) {
      const point = `${x(step).toFixed(1)},${Math.max(-1e6, Math.min(1e6, heights(index))).toFixed(1)}`;
      line += (index > first && drawable(index - 1) ? "L" : "M") + point;
      if (end - start <= FEW_POINTS || !(drawable(index - 1) || drawable(index + 1))) dots += `M${point}h0`;
    } else if (value !== null && !Number.isFinite(value) && index >= start && index < end) {
      const column = Math.round(x(step) / 8);
      if (!faults.has(column)) faults.set(column, { step, value, one });
    }
  }
  const look = `${one.tone}${one.isOld ? " old" : ""}`;
  const paths = [
    draw("path", { class: `line ${look}${end - start > pixels ? " dense" : ""}`, d: line }),
    draw("path", { class: `dots ${look}`, d: dots }),
  ];
  return { paths, faults: [...faults.values()] };
}

/** Whether `upper` would hide all of `lower`, which is then drawn wider. Only a few of the points are looked at. */
function covers(upper, lower, y) {
  const stride = Math.ceil(lower.steps.length / 50);
  const isNear = (step, index) => upper.steps[index] === step && Math.abs(y(upper.values[index]) - y(lower.values[index])) < 3;
  return !lower.isOld && lower.steps.every((step, index) => index % stride || isNear(step, index));
}

function nearest({ steps }, step) {
  const after = Math.min(bisect(steps, step), steps.length - 1);
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

class Chart {
  /** `zoom(from, to)` and `reset()` change the steps that every chart shows. */
  constructor(name, [title, unit], { zoom, reset }) {
    this.svg = draw("svg", { role: "img", "aria-label": `${title} by step` });
    this.faults = make("small", { class: "faults" });
    this.tip = make("div", { class: "tip", hidden: "" });
    const caption = make("figcaption", {}, title, make("small", {}, unit), this.faults);
    this.element = make("figure", { class: "chart", "data-curve": name }, caption, this.svg, this.tip);
    this.zoom = zoom;
    this.range = null; // Of values, once the reader has zoomed in on some.
    this.svg.addEventListener("dblclick", reset);
    this.svg.addEventListener("pointerdown", (event) => this.press(event));
    this.svg.addEventListener("pointermove", (event) => this.move(event));
    this.svg.addEventListener("pointerup", (event) => this.release(event));
    this.svg.addEventListener("pointercancel", () => this.rest());
    // A finger leaves as soon as it has tapped, and its reader still wants the values.
    this.svg.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || this.rest());
  }

  show(series, from, to, isLog) {
    const { width, height } = this.svg.getBoundingClientRect();
    const range = this.range ?? extent(series, from, to, isLog);
    const [top, bottom, right] = [MARGIN.top, height - MARGIN.bottom, width - MARGIN.right];
    const levels = range ? (isLog ? logTicks : ticks)(...range, Math.round(height / 42)) : [];
    const labels = tickLabels(levels);
    const left = Math.max(44, 12 + 7 * Math.max(...labels.map((label) => label.length)));
    if (right <= left || bottom <= top) return;
    const [x, y] = [scale(from, to, left, right), scale(...(range ?? [1, 2]), bottom, top, isLog)];
    const steps = ticks(from, to, Math.max(1, Math.round((right - left) / 70)), 1);
    const traces = series.map((one) => trace(one, from, to, x, y, right - left));
    if (series[1] && covers(series[1], series[0], y)) traces[0].paths[0].classList.add("under");
    const faults = traces.flatMap((traced) => traced.faults).sort((a, b) => a.step - b.step);
    // An inner svg clips what lies outside it. Its view box keeps the coordinates the same.
    const box = { x: left - 3, y: top - 3, width: right - left + 6, height: bottom - top + 6 };
    const plot = draw("svg", { ...box, viewBox: Object.values(box).join(" ") }, ...traces.flatMap((it) => it.paths));
    this.overlay = draw("g");
    this.svg.replaceChildren(
      ...levels.flatMap((level, index) => [
        draw("path", { class: "grid", d: `M${left},${y(level)}H${right}` }),
        draw("text", { class: "level", x: left - 8, y: y(level) + 4, "text-anchor": "end" }, labels[index]),
      ]),
      draw("path", { class: "axis", d: `M${left},${bottom}H${right}${steps.map((it) => `M${x(it)},${bottom}v4`).join("")}` }),
      ...tickLabels(steps).map((label, index) =>
        draw("text", { class: "step", x: x(steps[index]), y: height - 5, "text-anchor": "middle" }, label),
      ),
      ...faults.slice(0, 1).map(({ step }) => draw("path", { class: "fault-line", d: `M${x(step)},${top}V${bottom}` })),
      plot,
      ...faults.map(({ step, one }) => draw("path", { class: `fault ${one.tone}`, d: `M${x(step) - 3},3l6,6m0,-6l-6,6` })),
      range ? "" : draw("text", { x: (left + right) / 2, y: height / 2, "text-anchor": "middle" }, "Nothing to draw here"),
      this.overlay,
    );
    const [fault] = faults;
    this.faults.textContent = fault ? `× ${figure(fault.value)} ${faults[1] ? "first " : ""}at step ${whole(fault.step)}` : "";
    this.view = { series, x, y, left, right, top, bottom, width };
    this.rest();
  }

  /** Where the pointer is, kept inside the plot. */
  spot({ clientX, clientY }) {
    const [frame, { left, right, top, bottom }] = [this.svg.getBoundingClientRect(), this.view];
    return [Math.max(left, Math.min(right, clientX - frame.left)), Math.max(top, Math.min(bottom, clientY - frame.top))];
  }

  /** The pixels dragged over. Each direction is null until the drag has gone far enough in it. */
  dragged(event) {
    const [now, least] = [this.spot(event), [DRAG_PIXELS.across, DRAG_PIXELS.down]];
    return this.anchor.map((start, axis) =>
      Math.abs(now[axis] - start) < least[axis] ? null : [Math.min(start, now[axis]), Math.max(start, now[axis])],
    );
  }

  press(event) {
    if (event.button || !this.view) return;
    for (const tip of all(".tip")) tip.hidden = true;
    this.move(event);
    this.anchor = this.spot(event);
    this.svg.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.view) return;
    const [across, down] = this.anchor ? this.dragged(event) : [];
    if (!across && !down) return this.describe(this.spot(event)[0]);
    const [[x, right], [y, bottom]] = [across ?? [this.view.left, this.view.right], down ?? [this.view.top, this.view.bottom]];
    this.tip.hidden = true;
    this.overlay.replaceChildren(draw("rect", { class: "band", x, y, width: right - x, height: bottom - y }));
  }

  release(event) {
    const [across, down] = this.anchor ? this.dragged(event) : [];
    this.anchor = null;
    if (!across && !down) return;
    const [high, low] = down ? down.map(this.view.y.invert) : [];
    if (high - low > Math.abs(high) * 1e-9) this.range = [low, high];
    this.zoom(...(across ?? [this.view.left, this.view.right]).map(this.view.x.invert));
  }

  rest() {
    this.anchor = null;
    this.tip.hidden = true;
    this.overlay?.replaceChildren();
  }

  /** Say what each series has at the step nearest to `pixel`. */
  describe(pixel) {
    const { series, x, top, bottom, width } = this.view;
    const wanted = x.invert(pixel);
    const closest = series.map((one) => one.steps[nearest(one, wanted)]);
    const [step] = closest.sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted));
    const present = series.filter(({ steps }) => steps[0] <= step && step <= steps.at(-1));
    if (!present.length) return;
    const rows = present.slice(0, TIP_ROWS).map((one) => {
      const index = nearest(one, step);
      const elsewhere = one.steps[index] === step ? [] : [make("small", {}, `at ${whole(one.steps[index])}`)];
      const [swatch, value] = [make("i", { class: `swatch ${one.tone}` }), make("b", {}, figure(one.values[index], 6))];
      return make("div", {}, swatch, make("span", {}, one.label), value, ...elsewhere);
    });
    const more = present.length > TIP_ROWS ? `and ${present.length - TIP_ROWS} more` : "";
    this.tip.replaceChildren(make("strong", {}, `Step ${whole(step)}`), ...rows, more);
    this.tip.hidden = false;
    const room = this.tip.offsetWidth + 14;
    this.tip.style.left = `${Math.max(0, pixel + room < width ? pixel + 14 : pixel - room)}px`;
    this.overlay.replaceChildren(draw("path", { class: "cursor", d: `M${x(step)},${top}V${bottom}` }));
  }
}
