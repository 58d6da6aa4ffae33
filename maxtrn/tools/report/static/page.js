// Connects the page's controls, and draws it for the first time.

function startTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const label = () => byId("theme").replaceChildren(isDark() ? "Light" : "Dark");
  byId("theme").addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    label();
  });
  system.addEventListener("change", label);
  label();
}

/** Makes links scroll to their targets. In a notebook's frame, the browser would load the notebook instead. */
function startLinks(clearFilters) {
  for (const link of all('a[href^="#"]')) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      const target = byId(link.getAttribute("href").slice(1));
      if (target.hidden) clearFilters();
      if (target instanceof HTMLDetailsElement) target.open = true;
      target.scrollIntoView();
    });
  }
}

/** Makes a log open at its end, where the cause of a failure is. */
function startLogs() {
  for (const details of all("details.stage, details.log")) {
    details.addEventListener("toggle", () => {
      for (const log of details.open ? all("pre", details) : []) log.scrollTop = log.scrollHeight;
    });
  }
}

/** Starts the curves, the baseline and the filters. Returns a function that clears the filters. */
function startCells() {
  const viewer = new Viewer();
  const baseline = new Baseline(viewer);
  const refilter = () => {
    filterCells();
    viewer.refilter();
    baseline.show();
  };
  byId("filters")?.addEventListener("input", refilter);
  byId("status")?.addEventListener("input", filterCells);
  byId("export-results").addEventListener("click", exportResults);
  refilter();
  return () => {
    for (const control of all("#filters input, #filters select")) control.value = "";
    refilter();
  };
}

document.documentElement.classList.add("live");
startTheme();
startLogs();
startLinks(CELLS.length ? startCells() : () => {});
for (const button of all("button.sort")) button.addEventListener("click", () => sortBy(button.parentElement));
