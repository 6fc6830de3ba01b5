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
const grid = { packed: null, marks: null, peers: [], row: 0, drawn: null };

async function inflated(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackMarks({ bytes }) {
  if (bytes !== grid.packed) Object.assign(grid, { marks: await inflated(bytes), packed: bytes, drawn: null });
}

const markOf = (round, { column }) => (known(column) ? grid.marks[round * data.marks.width + column] : 0);

function drawGrid(peers) {
  // On a narrow screen a name stands above its strip, so that it is never cut.
  const above = byId("grid").clientWidth < 600 ? 16 : 0;
  const row = above ? 28 : peers.length > 24 ? 15 : 18;
  Object.assign(grid, { peers, row });
  byId("grid").classList.toggle("stacked", above > 0);
  byId("names").style.setProperty("--row", `${row}px`);
  patch(byId("names"), ...peers.map(({ key, name }) =>
    html("div", { "data-key": key, class: key === view.peer ? "chosen" : "" }, name)));

  const [canvas, [first, end]] = [byId("marks"), shownRounds()];
  const [count, width, height] = [end - first, canvas.clientWidth, row * peers.length];
  const drawn = [first, end, width, colour("--card"), ...peers.map((peer) => peer.column)].join();
  if (drawn === grid.drawn) return;
  grid.drawn = drawn;
  patch(byId("span"), count ? `Rounds ${whole(first)} to ${whole(end - 1)}` : "No round has ended.");
  const scale = Math.min(devicePixelRatio, 16000 / height);
  canvas.style.height = `${height}px`;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const context = canvas.getContext("2d");
  const colours = MARKS.map(([name]) => colour(name).match(/\w\w/g).map((digits) => parseInt(digits, 16)));
  const cells = Math.min(count, Math.ceil(width / 4));
  const gap = width / cells >= 7 ? Math.ceil(scale) : 0;
  const edge = (cell) => Math.round((cell * canvas.width) / cells);
  peers.forEach((peer, line) => {
    for (let cell = 0; cell < cells; cell++) {
      // Where a cell holds several rounds, it blends them, and a fault stands out.
      const weights = MARKS.map(() => 0);
      const stop = Math.floor(((cell + 1) * count) / cells);
      for (let round = Math.floor((cell * count) / cells); round < stop; round++) {
        const mark = markOf(first + round, peer);
        weights[mark] += MARKS[mark][2];
      }
      const total = weights.reduce((sum, weight) => sum + weight);
      const blend = [0, 1, 2].map((n) => weights.reduce((sum, w, mark) => sum + w * colours[mark][n], 0) / total);
      context.fillStyle = `rgb(${blend.map(Math.round)})`;
      const [top, tall] = [line * row + above + 1, row - above - 2];
      context.fillRect(edge(cell), top * scale, edge(cell + 1) - edge(cell) - gap, tall * scale);
    }
  });
}

function point(event) {
  const [first, end] = shownRounds();
  const peer = grid.peers[Math.floor(event.offsetY / grid.row)];
  const round = first + Math.floor((event.offsetX / event.target.clientWidth) * (end - first));
  if (!peer || round < 0 || round >= data.round) return;
  const used = data.peers.filter((other) => MARKS[markOf(round, other)][1] === "used");
  patch(byId("pointed"),
    `Round ${whole(round)}, ${peer.name}: ${MARKS[markOf(round, peer)][1]}. ` +
    `Used: ${used.map((other) => other.name).join(", ") || "nobody"}.`);
}

byId("grid-legend").append(...[3, 2, 1, 4, 0, 5].map((mark) =>
  html("span", {}, html("i", { style: `background: var(${MARKS[mark][0]})` }), MARKS[mark][1])));
byId("marks").addEventListener("pointermove", point);
byId("marks").addEventListener("pointerdown", point);
