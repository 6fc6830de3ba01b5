// What the reader has chosen. It is kept in the address, so that it survives a reload too.

let data = JSON.parse(byId("data").textContent);
const view = { axis: "round", from: "", to: "", search: "", sort: "", down: "", peer: "" };
const FEWEST_ROUNDS = 8;

function recall() {
  for (const [name, value] of new URLSearchParams(location.hash.slice(1))) {
    if (Object.hasOwn(view, name)) view[name] = value;
  }
  if (!["round", "tokens", "time"].includes(view.axis)) view.axis = "round";
  byId("axis").value = view.axis;
  byId("search").value = view.search;
}

function choose(changes) {
  Object.assign(view, changes);
  const chosen = Object.entries(view).filter(([, value]) => value !== "");
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  draw();
}

// The first and last round in the chart and the grid. With no last, they follow the swarm.
function shownRounds() {
  const to = clamp(parseInt(view.to) || data.round, 0, data.round);
  return [clamp(parseInt(view.from) || 0, 0, Math.max(to - 1, 0)), to];
}

function zoom(middle, count) {
  count = Math.min(Math.max(Math.round(count), FEWEST_ROUNDS), data.round);
  const from = clamp(Math.round(middle - count / 2), 0, data.round - count);
  choose({ from: from || "", to: from + count < data.round ? from + count : "" });
}
