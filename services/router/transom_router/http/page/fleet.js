// The workers and their KV memory, from /status.

import { byId, call, element } from "./api.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;

const count = (number) => number.toLocaleString("en");
const get = async (path) => (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();

function memoryCell(frames, pools, perFrame) {
  if (!frames?.total || !perFrame) return element("td", "", "–");
  const percent = (part) => (100 * part) / frames.total;
  const parts = ["pinned", "cached", "quarantined"].map((state) => {
    const part = element("span", state);
    part.style.width = `${percent(frames[state])}%`;
    return part;
  });
  const kinds = Object.entries(pools).map(
    ([kind, pages]) => `${kind} ${percent((pages.total - pages.free) / perFrame[kind]).toFixed(0)}%`,
  );
  const cell = element("td", "", element("div", "bar", ...parts), element("small", "", kinds.join(", ")));
  cell.title = `${count(frames.total - frames.free)} of ${count(frames.total)} frames hold pages`;
  return cell;
}

function row(worker) {
  return element(
    "tr", "",
    element("td", "", worker.id ?? `${worker.role} at ${worker.url}`),
    element("td", worker.ready ? "ready" : "error", worker.ready ? "ready" : worker.problem),
    element("td", "", count(worker.running)),
    element("td", "", count(worker.waiting)),
    memoryCell(worker.frames, worker.pools, worker.pages_per_frame),
    memoryCell(worker.host_frames, worker.host_pools, worker.pages_per_frame),
  );
}

async function refresh() {
  byId("model").textContent ||= (await get("v1/models")).data[0].id;
  const { workers, totals } = await get("status");
  byId("workers").replaceChildren(...workers.map(row));
  const rate = (100 * totals.cached_tokens) / totals.prompt_tokens;
  byId("hit-rate").textContent = totals.prompt_tokens ? `${rate.toFixed(1)}%` : "–";
  byId("prompt-tokens").textContent = count(totals.prompt_tokens);
  byId("output-tokens").textContent = count(totals.generated_tokens);
  if (!workers.length) throw new Error("the router knows of no workers");
}

while (true) {
  const key = byId("key").value;
  const error = await refresh().then(() => null, (error) => error);
  const needsAdmin = [403, 404].includes(error?.status); // an Ingress has no /status without an admin key
  const problem = error && !needsAdmin ? error.message : "";
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
  byId("workers").classList.toggle("stale", Boolean(problem));
  byId("fleet").hidden = needsAdmin;
  byId("admin-only").hidden = !needsAdmin;
  // A key that was refused is not tried again, since the router logs each refusal.
  do await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  while ((needsAdmin || error?.status === 401) && key === byId("key").value);
}
