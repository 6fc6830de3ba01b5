// Each peer's part in each round. A canvas, as there may be millions.

// In the order of `Mark` in timeline.py: the colour, the words, and the weight in a blend.
const MARKS = [
  ["--absent", "absent", 1],
  ["--late", "late", 4],
  ["--turn", "not its turn", 1],
  ["--used", "used", 3],
  ["--out", "left out", 12],
  ["--unknown", "no record", 1],
];
const SPANS = [50, 200, 1000];
const grid = { data: null, packed: null, marks: null, first: 0, count: 0, row: 0, follows: true };

async function inflated(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function markOf(round, row) {
  const { columns, width } = grid.data.marks;
  return known(columns[row]) ? grid.marks[round * width + columns[row]] : 0;
}

async function showGrid(data) {
  const marks = data.marks.bytes === grid.packed ? grid.marks : await inflated(data.marks.bytes);
  Object.assign(grid, { data, marks, packed: data.marks.bytes, row: data.peers.length > 24 ? 14 : 18 });
  const span = byId("span");
  const spans = SPANS.filter((count) => count < data.round);
  if (span.options.length !== spans.length + 1) {
    const chosen = span.value || "all";
    span.replaceChildren(...[...spans, "all"].map((count) => html("option", {}, count)));
    span.value = chosen;
  }
  byId("names").style.setProperty("--row", `${grid.row}px`);
  byId("names").replaceChildren(...data.peers.map((peer) => html("div", {}, peer.name)));
  drawGrid();
}

function drawGrid() {
  const { data, row } = grid;
  const [canvas, until] = [byId("marks"), byId("until")];
  const count = Math.min(Number(byId("span").value) || Infinity, data.round);
  Object.assign(until, { min: count, max: data.round, hidden: count === data.round });
  if (grid.follows) until.value = data.round;
  const first = Number(until.value) - count;
  Object.assign(grid, { first, count });
  byId("axis").firstElementChild.textContent = count ? `round ${whole(first)}` : "No round has ended.";
  byId("axis").lastElementChild.textContent = count ? whole(first + count - 1) : "";

  const [width, height] = [canvas.clientWidth, row * data.peers.length];
  const scale = Math.min(devicePixelRatio, 16000 / height);
  canvas.style.height = `${height}px`;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const [context, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
  const colours = MARKS.map(([name]) =>
    style.getPropertyValue(name).match(/\w\w/g).map((digits) => parseInt(digits, 16)));
  const cells = Math.min(count, Math.ceil(width / 4));
  const gap = width / cells >= 7 ? Math.ceil(scale) : 0;
  const edge = (cell) => Math.round((cell * canvas.width) / cells);
  for (let peer = 0; peer < data.peers.length; peer++) {
    for (let cell = 0; cell < cells; cell++) {
      // Where a cell holds several rounds, it blends them, and a fault stands out.
      const weights = MARKS.map(() => 0);
      const end = Math.floor(((cell + 1) * count) / cells);
      for (let round = Math.floor((cell * count) / cells); round < end; round++) {
        const mark = markOf(first + round, peer);
        weights[mark] += MARKS[mark][2];
      }
      const total = weights.reduce((sum, weight) => sum + weight);
      const blend = [0, 1, 2].map((n) => weights.reduce((sum, w, mark) => sum + w * colours[mark][n], 0) / total);
      context.fillStyle = `rgb(${blend.map(Math.round)})`;
      context.fillRect(edge(cell), (peer * row + 1) * scale, edge(cell + 1) - edge(cell) - gap, (row - 2) * scale);
    }
  }
}

function point(event) {
  const peer = Math.floor(event.offsetY / grid.row);
  const round = grid.first + Math.floor((event.offsetX / event.target.clientWidth) * grid.count);
  if (!grid.data?.peers[peer] || round < 0 || round >= grid.data.round) return;
  const used = grid.data.peers.filter((_, other) => MARKS[markOf(round, other)][1] === "used");
  byId("pointed").textContent =
    `Round ${whole(round)}, ${grid.data.peers[peer].name}: ${MARKS[markOf(round, peer)][1]}. ` +
    `Used: ${used.map((other) => other.name).join(", ") || "nobody"}.`;
}

byId("grid-legend").append(...[3, 2, 1, 4, 0, 5].map((mark) =>
  html("span", {}, html("i", { style: `background: var(${MARKS[mark][0]})` }), MARKS[mark][1])));
byId("marks").addEventListener("pointermove", point);
byId("marks").addEventListener("pointerdown", point);
byId("span").addEventListener("change", drawGrid);
byId("until").addEventListener("input", ({ target }) => {
  grid.follows = target.value === target.max;
  drawGrid();
});
