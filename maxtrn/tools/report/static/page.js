// Starting the page.

function startTheme() {
  const [root, system] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const label = () => byId("theme").replaceChildren(isDark() ? "Light" : "Dark");
  byId("theme").addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    label();
  });
  system.addEventListener("change", label);
  label();
}

/** Left to the browser, a link in a notebook's frame would load the notebook into it. */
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

/** A log opens at its end, where the cause of a failure is. */
function startLogs() {
  for (const details of all("details.stage, details.log")) {
    details.addEventListener("toggle", () => {
      for (const log of details.open ? all("pre", details) : []) log.scrollTop = log.scrollHeight;
    });
  }
}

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
